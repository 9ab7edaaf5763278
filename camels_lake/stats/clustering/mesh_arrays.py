"""The maps or grids that a statistic is given, in any kind of array, and its result's labels."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.errors import (
    MissingDataError,
    SourceError,
    UsageError,
    check_count,
    check_units,
    is_positive,
    listing,
    short_repr,
)
from camels_lake.kernels.mesh_batches import is_on_gpu
from camels_lake.runtime.memory import memory
from camels_lake.schema.choices import is_scalar

Field = Any  # a DataArray; a NumPy, Dask or CuPy array; or the path of a .npy file

COMOVING = "cMpc/h"

_LARGEST_SIZE = 20_000  # comoving Mpc/h; CAMELS' smallest box is 25,000 in its files' own unit
_MAP_DIMS, _GRID_DIMS = ("u", "v"), ("x", "y", "z")
_PIXEL_DIMS = "<first>", "<second>", "<third>"  # names that no user's dimension has


@dataclass(frozen=True)
class Meshes:
    """An argument that holds maps or grids, with a name for each of its dimensions."""

    subject: str  # how messages refer to it, such as "The field of mesh_spectrum"
    array: xr.DataArray
    pixel_dims: tuple[Hashable, ...]

    @property
    def ndim(self) -> int:
        """The number of dimensions of one mesh: 2 for a map, and 3 for a grid."""
        return len(self.pixel_dims)

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape of one mesh."""
        return tuple(self.array.sizes[dim] for dim in self.pixel_dims)

    @property
    def other_dims(self) -> list[Hashable]:
        """The dimensions along which the meshes lie."""
        return [dim for dim in self.array.dims if dim not in self.pixel_dims]

    @property
    def is_lazy(self) -> bool:
        """Whether the values are a Dask array."""
        return self.array.chunks is not None

    @property
    def is_of_lake(self) -> bool:
        """Whether these are a lake's maps, grids or stamps, with the attributes that those have."""
        return "kernel" in self.array.attrs

    @property
    def variable(self) -> xr.Variable:
        """The values with the pixels' dimensions last, under names that all meshes share."""
        ordered = self.array.variable.transpose(*self.other_dims, *self.pixel_dims)
        return xr.Variable((*self.other_dims, *_PIXEL_DIMS[: self.ndim]), ordered.data)

    @property
    def name(self) -> str:
        """The field's long name, or else its name, or "" if it has neither."""
        return str(self.array.attrs.get("long_name", self.array.name or ""))

    @property
    def units(self) -> str:
        """The units of the values, or "unknown"."""
        return str(self.array.attrs.get("units", "unknown"))


def open_meshes(
    function: str, fields: Mapping[str, Field], ndim: int | None, *, paired: bool = True
) -> list[Meshes]:
    """Return the arguments `fields` of a function, by name, as meshes. Nothing is read.

    A plain array takes the dimensions of a DataArray beside it. If the arguments are `paired`, mesh
    by mesh, they must have the same labels along any dimension that they share.
    """
    if ndim is not None:
        check_count("ndim", ndim, 2, 3)
    subjects = [f"The argument `{name}` of {function}" for name in fields]
    arrays = list(map(as_array, subjects, fields.values()))
    found: dict[int, Meshes] = {}
    partner, given_ndim = None, ndim
    for number, (subject, array) in enumerate(zip(subjects, arrays, strict=True)):
        if isinstance(array, xr.DataArray):
            dims = _pixel_dims(subject, array, given_ndim if "kernel" in array.attrs else ndim)
            if partner and set(dims) == set(partner.pixel_dims):
                dims = partner.pixel_dims
            found[number] = Meshes(subject, array, dims)
            partner, ndim = partner or found[number], len(dims)
    # The array with the most axes names them for the other.
    for number in sorted(set(range(len(arrays))) - found.keys(), key=lambda n: -arrays[n].ndim):
        found[number] = _named(subjects[number], arrays[number], ndim, partner, paired)
        partner, ndim = partner or found[number], found[number].ndim
    meshes = [found[number] for number in range(len(arrays))]
    if paired and len(meshes) > 1:
        _check_pairs(*meshes)
    return meshes


def as_array(subject: str, field: Field) -> Any:
    """Return a field as a DataArray, or a NumPy, Dask or CuPy array, of real numbers.

    A .npy file is mapped, and not read. `subject` starts the message of a UsageError.
    """
    if isinstance(field, xr.Dataset):
        raise UsageError(f"{subject} is a Dataset. Choose one of its fields: {listing(field)}.")
    if isinstance(field, str | os.PathLike):
        field = _mapped_file(field)
    elif isinstance(field, np.ma.MaskedArray):
        field = np.ma.filled(field.astype(np.result_type(field.dtype, np.float32)), np.nan)
    elif not (isinstance(field, xr.DataArray) or is_on_gpu(field) or hasattr(field, "dask")):
        kind = type(field).__name__
        try:
            field = np.asarray(field)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{subject} is a {kind} that NumPy cannot read: {error}") from error
        if field.dtype == object:
            raise UsageError(
                f"{subject} takes an array of maps or grids, not a {kind}. For those of a lake, "
                'pass lake.maps("Mgas").Mgas, for example.'
            )
    if field.dtype.kind not in "fiub" or field.ndim < 2:
        raise UsageError(
            f"{subject} takes maps or grids of real numbers, not an array of {field.dtype} with "
            f"the shape {field.shape}."
        )
    return field


def checked_size(size: Any) -> float:
    """Return the option `size` as a float. Raise a UsageError unless it is a positive number."""
    check_units("size", size, COMOVING)
    number: Any = np.asarray(size).item() if is_scalar(size) else None
    if not is_positive(number):
        raise UsageError(f"size is the side of a mesh in comoving Mpc/h, not {short_repr(size)}.")
    if number > _LARGEST_SIZE:
        raise UsageError(
            f"size is in comoving Mpc/h, and {number:g} is wider than the observable universe. If "
            "it is in kpc/h, divide it by 1,000."
        )
    return float(number)


def _mapped_file(path: str | os.PathLike[str]) -> np.ndarray:
    """Return the array in a .npy file, mapped into memory."""
    try:
        return np.lib.format.open_memmap(Path(path).expanduser(), "r")
    except FileNotFoundError as error:
        raise MissingDataError(f"There is no file of maps or grids at {path}.") from error
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(
            f"{path} cannot be opened as a whole .npy file of numbers: {error}. If it has another "
            "format, pass its array instead."
        ) from error


def _pixel_dims(subject: str, array: xr.DataArray, ndim: int | None) -> tuple[Hashable, ...]:
    """Return the dimensions of one mesh of a DataArray, in its own order.

    They are found by their names, and are otherwise its last ones.
    """
    for names in (_MAP_DIMS, _GRID_DIMS):
        present = [dim for dim in array.dims if dim in names]
        if len(present) >= (ndim or 2):
            return tuple(present[-(ndim or 3) :])
    if "kernel" in array.attrs:  # a lake's result, whose other dimensions are not of space
        raise UsageError(
            f"{subject} lies over ({listing(array.dims)}), which has no {ndim or 2} dimensions of "
            "space. Those are u and v for maps, and x, y and z for grids."
        )
    return array.dims[-_checked_ndim(subject, array.shape, ndim) :]


def _checked_ndim(subject: str, shape: tuple[int, ...], ndim: int | None) -> int:
    """Return how many of an array's last axes make one mesh: `ndim`, or 2 if nothing else fits."""
    is_square = shape[-1] == shape[-2]
    if ndim is None and (len(shape) == 2 or (is_square and shape[-3] != shape[-1])):
        return 2
    if ndim is None or ndim > len(shape):
        raise UsageError(
            f"{subject} has the shape {shape}. Pass ndim=2 if its last two axes are maps, or "
            "ndim=3 if its last three are grids."
        )
    return ndim


def _named(
    subject: str, array: Any, ndim: int | None, partner: Meshes | None, paired: bool
) -> Meshes:
    """Return a plain array as meshes. Its last dimensions are named after any `partner`'s."""
    ndim = _checked_ndim(subject, array.shape, ndim)
    pixel_dims: tuple[Hashable, ...] = _PIXEL_DIMS[:ndim]
    names = list(pixel_dims)
    if partner:
        pixel_dims, names = partner.pixel_dims, list(partner.array.dims)
        if not (paired and array.ndim >= len(names)) and set(names[-ndim:]) != set(pixel_dims):
            names = [dim for dim in names if dim in pixel_dims]
        names = names[-array.ndim if paired else -ndim :]
    count = array.ndim - len(names)
    new = ["sample"] if count == 1 else [f"dim_{axis}" for axis in range(count)]
    new = [f"new_{dim}" if dim in names else dim for dim in new]
    return Meshes(subject, xr.DataArray(array, dims=[*new, *names]), pixel_dims)


def _check_pairs(first: Meshes, second: Meshes) -> None:
    """Raise a UsageError unless each mesh of one argument has its counterpart in the other."""
    fewer, more = sorted((set(each.other_dims) for each in (first, second)), key=len)
    if not fewer <= more:
        raise UsageError(
            f"{first.subject} lies over ({listing(first.other_dims)}) and its counterpart over "
            f"({listing(second.other_dims)}). Rename the dimensions along which they are pairs."
        )
    for dim in (dim for dim in first.other_dims if dim in second.other_dims):
        counts = [meshes.array.sizes[dim] for meshes in (first, second)]
        labels = [m.array.indexes[dim] for m in (first, second) if dim in m.array.indexes]
        if counts[0] != counts[1] or (len(labels) == 2 and not labels[0].equals(labels[1])):
            raise UsageError(
                f"{first.subject} has the shape {first.array.shape} and its counterpart "
                f"{second.array.shape}, and they differ along `{dim}`. Select the same meshes of "
                "both, in the same order and shape. If they are not pairs, compare_meshes takes "
                "paired=False."
            )


def for_each_mesh(
    function: Callable[..., np.ndarray], meshes: Sequence[Meshes], sizes: dict[str, int]
) -> xr.DataArray:
    """Return `function` of the arguments' values, lazily if any is lazy, with their coordinates.

    The function takes arrays whose last axes are the pixels', and whose others may need to be
    broadcast. It returns floats that have dimensions of these `sizes` in place of the pixels'.
    """
    pixel_dims, variables = _PIXEL_DIMS[: meshes[0].ndim], [each.variable for each in meshes]
    if taken := [dim for each in meshes for dim in each.other_dims if dim in sizes]:
        raise UsageError(f"The result has a dimension `{taken[0]}`. Rename that of the meshes.")
    if any(each.is_lazy for each in meshes):
        variables = [_in_whole_meshes(variable, pixel_dims) for variable in variables]
    result = xr.apply_ufunc(
        function,
        *variables,
        input_core_dims=[pixel_dims] * len(meshes),
        output_core_dims=[list(sizes)],
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": sizes, "allow_rechunk": True, "meta": np.empty(0)},
    )
    return xr.DataArray(result, shared_coords(meshes))


def _in_whole_meshes(variable: xr.Variable, pixel_dims: Sequence[str]) -> xr.Variable:
    """Return a variable as a Dask array whose chunks cut no mesh, and are not too large."""
    if variable.chunks is None:
        memory.check(variable.nbytes, "Dask's copy of an array that is paired with a lazy one")
    elif all(len(variable.chunksizes[dim]) == 1 for dim in pixel_dims):
        return variable
    return variable.chunk({dim: -1 if dim in pixel_dims else "auto" for dim in variable.dims})


def shared_coords(meshes: Sequence[Meshes]) -> dict[Hashable, xr.Variable]:
    """Return the coordinates that label the meshes, less those in which two arguments differ.

    Lazy coordinates are not compared, since that would compute them. Nor is the redshift, in which
    a run differs a little from its twin.
    """
    candidates: dict[Hashable, list[xr.Variable]] = {}
    for each in meshes:
        for name, coord in each.array.coords.variables.items():
            if name not in each.pixel_dims and not set(coord.dims) & set(each.pixel_dims):
                candidates.setdefault(name, []).append(coord)
    coords = {}
    for name, (first, *others) in candidates.items():
        second = others[0] if others else first
        is_compared = first.dims == second.dims and not (first.chunks or second.chunks)
        if name == "redshift" or not is_compared or first.equals(second):
            coords[name] = second if second.ndim > first.ndim else first
    return coords
