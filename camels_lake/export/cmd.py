"""Maps and grids as the files of the CAMELS Multifield Dataset (CMD)."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.errors import MissingDataError, UsageError, check_flags, listing
from camels_lake.export.files import check_output_path, report_write_errors, staging_folder
from camels_lake.query.lake import Lake
from camels_lake.schema.choices import select_snapshots
from camels_lake.schema.maps import MAP_FIELDS, SIX_PARAMETER_LABELS, SIX_PARAMETER_SETS
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.schema.suites import RELEASE, hydro_name, is_nbody, is_release_volume, natural_key

_HYDRO_FIELDS = [name for name in MAP_FIELDS if name not in ("y", "tau")]
_SUITE_NAMES = {suite: name for name, suite in RELEASE.cmd_suites.items()}


def export_cmd(
    lake: Lake,
    folder: str | os.PathLike[str],
    fields: str | Sequence[str] | None = None,
    *,
    grids: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Write a selection's maps, or its `grids`, and their labels under CMD's names.

    There is one float32 `.npy` file for each field, set and snapshot, in which map number
    `(run * 3 + axis) * slabs + slab` has the labels of row `run`. A `.json` file beside the labels
    names their runs and columns. `fields` are by default CMD's 13, or Mtot for N-body runs, and
    `options` are those of `Lake.maps` or `Lake.grids`, but no region or axis. Values are in CMD's
    units. Computes now, and reads each box once.

    Returns the paths. Nothing appears in `folder` unless everything was computed.
    """
    check_flags({"grids": grids, "overwrite": overwrite}, "grids overwrite")
    if partial := {"axis", "center", "width", "depth"} & options.keys():
        raise UsageError(
            f"CMD's files show whole boxes along all three axes, so an export takes no "
            f"{min(partial)}. Save a region with `to_netcdf` or `camels-lake maps`."
        )
    folder, index = Path(folder), lake.index
    suite = index.attrs["suite"]
    if fields is None:
        fields = ["Mtot"] if is_nbody(suite) else _HYDRO_FIELDS
    name = "Nbody_" * is_nbody(suite) + _SUITE_NAMES.get(hydro_name(suite), hydro_name(suite))
    texts: dict[Path, str] = {}
    arrays: dict[Path, da.Array] = {}
    for set_name in dict.fromkeys(np.atleast_1d(index.set).tolist()):
        part = _in_order(lake.sel(set=set_name))
        result = (part.grids if grids else part.maps)(fields, **options)
        stacks = {folder / file: array for file, array in _stacks(result, f"{name}_{set_name}")}
        labels = label_texts(part.index, np.atleast_1d(result.run).tolist())
        labels_at = {folder / f"params_{set_name}_{name}{end}": t for end, t in labels.items()}
        if _differ(labels_at):
            _check_none_mislabelled(folder, name, set_name, stacks)
        texts |= labels_at
        arrays |= stacks
    _write(folder, texts, arrays, 3 if grids else 2, overwrite)
    return [*arrays, *texts]


def _in_order(lake: Lake) -> Lake:
    return lake.sel(run=sorted(set(np.atleast_1d(lake.index.run).tolist()), key=natural_key))


def _stacks(result: xr.Dataset, name: str) -> list[tuple[str, da.Array]]:
    """Each file's name, and its values with the runs first."""
    result = result.expand_dims([dim for dim in ("run", "snapshot") if dim not in result.dims])
    moments = [result.isel(snapshot=n) for n in range(result.sizes["snapshot"])]
    endings = list(map(_ending, moments))
    if len(set(endings)) < len(endings):
        raise UsageError(f"Two snapshots would share a file name, among {listing(endings)}.")
    kind = "Maps" if "slab" in result.dims else "Grids"
    return [
        (f"{kind}_{field}_{name}_{ending}.npy", array.data)
        for moment, ending in zip(moments, endings, strict=True)
        for field, array in moment.items()
    ]


def _ending(moment: xr.Dataset) -> str:
    """Runs differ slightly in redshift, so the release's outputs go by their nominal one."""
    number, volume = int(moment.snapshot), moment.attrs["volume"]
    released = is_release_volume(volume)
    z = abs(1 / SCALE_FACTORS[number] - 1 if released else float(moment.redshift.median()))
    if "slab" in moment.dims:
        return f"z={z:.2f}"
    # CMD's grids have one decimal, which only the output nearest to that redshift may claim.
    claims = released and select_snapshots(None, round(z, 1), volume, {}) == [number]
    return f"{moment.attrs['pixels']}_z={round(z, 1 if claims else 2)}"


def _differ(texts: dict[Path, str]) -> list[Path]:
    """Those that exist with other contents. The same labels may serve further exports."""
    found = []
    for path, text in texts.items():
        with report_write_errors(path):
            if path.exists() and path.read_bytes() != text.encode():
                found.append(path)
    return found


def _check_none_mislabelled(
    folder: Path, name: str, set_name: str, replaced: dict[Path, da.Array]
) -> None:
    ours = re.compile(rf"(Maps|Grids)_.+(?<!_Nbody)_{re.escape(f'{name}_{set_name}')}_(\d+_)?z=.*")
    earlier = (path for path in sorted(folder.glob("*.npy")) if ours.fullmatch(path.name))
    if kept := [path.name for path in earlier if path not in replaced]:
        raise UsageError(
            f"{folder} holds labels of other runs of {set_name}, and new ones would mislabel "
            f"{listing(kept, 3)}. Choose another folder."
        )


def _write(
    folder: Path, texts: dict[Path, str], arrays: dict[Path, da.Array], dims: int, overwrite: bool
) -> None:
    def check() -> None:
        for path in [*arrays, *_differ(texts)]:
            check_output_path(path, overwrite)

    check()
    with staging_folder(folder, sum(int(array.nbytes) for array in arrays.values())) as drafts:
        for path, text in texts.items():
            (drafts / path.name).write_text(text)
        write_stacks({drafts / path.name: array for path, array in arrays.items()}, dims)
        check()  # another export may have finished in the meantime
        # In this order, even a crash leaves no array beside the wrong labels.
        for path in arrays:
            path.unlink(missing_ok=True)
        for path in [*texts, *arrays]:
            (drafts / path.name).replace(path)


_NOT_PARAMETERS = ("run", "set", "seed", "snapshot", "redshift")


def label_texts(index: xr.Dataset, runs: list[str]) -> dict[str, str]:
    """The two files of these runs of one set's index, by their endings."""
    rows = [np.atleast_1d(index.run).tolist().index(run) for run in runs]
    set_name = str(np.atleast_1d(index.set)[0])
    values = {
        str(name): np.atleast_1d(coord)[rows]
        for name, coord in index.coords.items()
        if name not in _NOT_PARAMETERS
    }
    # No header holds sigma8, so it stays among the columns to show a run that has no table row.
    known = [name for name, row in values.items() if name == "sigma8" or np.isfinite(row).any()]
    columns = _columns(known, set_name)
    table = np.column_stack([values[name] for name in columns])
    if unlabelled := np.array(runs)[np.isnan(table).any(axis=1)].tolist():
        raise MissingDataError(
            f"No parameter table gave all the labels of {listing(unlabelled)}. Ingest again with "
            "--parameters, or save maps without labels with `camels-lake maps`."
        )
    sidecar = {name: index.attrs[name] for name in ("suite", "volume")}
    sidecar |= {"set": set_name, "columns": columns, "runs": runs}
    return {
        ".txt": "".join(" ".join(map(repr, row)) + "\n" for row in table.tolist()),
        ".json": json.dumps(sidecar, indent=1) + "\n",
    }


def _columns(known: list[str], set_name: str) -> list[str]:
    if not set(SIX_PARAMETER_LABELS) <= set(known):
        return known
    return (
        SIX_PARAMETER_LABELS
        if set_name in SIX_PARAMETER_SETS
        else list(dict.fromkeys(SIX_PARAMETER_LABELS + known))
    )


@dataclass(frozen=True)
class _Target:
    """Plain writes, since a memory map would crash on a full disk where these raise."""

    path: Path
    header_bytes: int
    shape: tuple[int, ...]

    def __setitem__(self, place: tuple[slice, ...], block: np.ndarray) -> None:
        first = np.ravel_multi_index([span.start for span in place], self.shape)
        last = np.ravel_multi_index([span.stop - 1 for span in place], self.shape)
        assert last - first + 1 == block.size, "a block must be one stretch of the file"
        with self.path.open("r+b") as file:
            file.seek(self.header_bytes + int(first) * block.itemsize)
            file.write(np.ascontiguousarray(block).data)


def write_stacks(arrays: dict[Path, da.Array], item_dims: int) -> None:
    """Save each as a stack of items, merging its leading axes. Shared work is done once."""
    targets = []
    for path, array in arrays.items():
        shape = int(np.prod(array.shape[:-item_dims])), *array.shape[-item_dims:]
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            targets.append(_Target(path, file.tell(), array.shape))
    da.store(list(arrays.values()), targets, lock=False)  # type: ignore[arg-type]
