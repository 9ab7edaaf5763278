"""Exporting maps and grids, with their labels, as files of the CAMELS Multifield Dataset (CMD)."""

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
from camels_lake.query.provenance.files import sidecar_of
from camels_lake.results.provenance_attributes import provenance_text
from camels_lake.schema.maps import MAP_FIELDS, SIX_PARAMETER_LABELS, SIX_PARAMETER_SETS
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.suites import RELEASE, hydro_name, is_nbody, natural_key, suite_amplitudes

_HYDRO_FIELDS = [name for name in MAP_FIELDS if name not in ("y", "tau", "kSZ")]  # CMD's 13
_CMD_SUITE_NAMES = {suite: name for name, suite in RELEASE.cmd_suites.items()}
# The index's other coordinates.
_NOT_PARAMETERS = ("suite", "volume", "run", "set", "seed", "snapshot", "redshift", "base_run")


def export_cmd(
    lake: Lake,
    folder: str | os.PathLike[str],
    fields: str | Sequence[str] | None = None,
    *,
    grids: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Write a selection's maps or grids, and their labels, as the CAMELS Multifield Dataset does.

    There is one float32 `.npy` file for each field, set and snapshot, with CMD's name and units.
    In it, map number `(run * 3 + axis) * slabs + slab`, or grid number `run`, has the labels in
    row `run` of the set's `params` text file. A `.json` file beside that names its rows and
    columns. This computes now, and reads each box once. Nothing appears in `folder` unless
    everything was computed.

    Each array's provenance is in a file beside it, whose name ends in `.provenance.json`.

    Each suite has its own files. CMD's names do not tell volumes apart, so a list of volumes gets a
    subfolder for each, such as `L25n256`.

    Parameters
    ----------
    lake
        The runs and snapshots to export. Runs are written in their natural order.
    folder
        The folder to write in, which is created if necessary.
    fields
        The fields of `Lake.maps` to write. By default they are CMD's 13, or Mtot for N-body runs.
    grids
        Whether to write three-dimensional grids instead of maps.
    overwrite
        Whether to replace files that are already there. New labels are refused even so if they
        would mislabel arrays that stay in the folder.
    **options
        Further options of `Lake.maps` or `Lake.grids`, such as `pixels`, but no region or axis.

    Returns
    -------
    list of pathlib.Path
        The files written: the arrays, then the labels, and then the arrays' provenance.

    Examples
    --------
    >>> cv = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> paths = cl.export_cmd(cv, "cmd", "Mgas", pixels=16, slabs=2, kernel="cic")
    >>> paths[0].name, np.load(paths[0]).shape
    ('Maps_Mgas_IllustrisTNG_CV_z=0.00.npy', (18, 16, 16))
    """
    check_flags({"grids": grids, "overwrite": overwrite}, "grids overwrite")
    if refused := {"axis", "center", "width", "depth"} & options.keys():
        raise UsageError(
            f"CMD's files show whole boxes along all three axes, so an export takes no "
            f"{min(refused)}. Save a region with `to_netcdf` or `camels-lake maps`."
        )
    label_files: dict[Path, str] = {}
    array_files: dict[Path, da.Array] = {}
    provenances: dict[Path, str] = {}
    for part in lake.split():
        subfolder = part._selection.volume if "volume" in lake._listed.dims else ""
        labels, arrays, texts = _files_of_suite(
            part, Path(folder, subfolder), fields, grids, options
        )
        label_files |= labels
        array_files |= arrays
        provenances |= texts
    _write_files(Path(folder), label_files, array_files, provenances, 3 if grids else 2, overwrite)
    return [*array_files, *label_files, *provenances]


def _files_of_suite(
    lake: Lake,
    folder: Path,
    fields: str | Sequence[str] | None,
    grids: bool,
    options: dict[str, Any],
) -> tuple[dict[Path, str], dict[Path, da.Array], dict[Path, str]]:
    """Return the labels, lazy arrays and their provenance for one suite and volume, by path."""
    index = lake.index
    suite = index.attrs["suite"]
    if fields is None:
        fields = ["Mtot"] if is_nbody(suite) else _HYDRO_FIELDS
    cmd_suite = _cmd_suite_name(suite)
    label_files: dict[Path, str] = {}
    array_files: dict[Path, da.Array] = {}
    provenances: dict[Path, str] = {}
    selection = lake._selection
    if selection.output_choices:  # Each set is exported at the outputs that z= gave for them all.
        lake = Lake(selection.at_snapshots(selection.snapshots), lake._cache)
    for set_name in dict.fromkeys(np.atleast_1d(index.set).tolist()):
        one_set = _sort_runs(lake.sel(set=set_name))
        result = one_set.grids(fields, **options) if grids else one_set.maps(fields, **options)
        arrays = _arrays_by_path(
            result, folder, f"{cmd_suite}_{set_name}", selection.listed_outputs
        )
        texts = _label_texts(_stated_index(one_set), np.atleast_1d(result.run).tolist())
        labels = {folder / f"params_{set_name}_{cmd_suite}{end}": texts[end] for end in texts}
        if _changed_files(labels):
            _check_none_mislabelled(folder, cmd_suite, set_name, arrays)
        label_files |= labels
        array_files |= arrays
        provenances |= dict.fromkeys(map(sidecar_of, arrays), provenance_text(result) + "\n")
    return label_files, array_files, provenances


def _cmd_suite_name(suite: str) -> str:
    """Return the name of a suite in CMD's file names, such as "Nbody_IllustrisTNG"."""
    name = _CMD_SUITE_NAMES.get(hydro_name(suite), hydro_name(suite))
    return f"Nbody_{name}" if is_nbody(suite) else name


def _sort_runs(lake: Lake) -> Lake:
    """Return the selection with each run once, in natural order, so that LH_2 precedes LH_10."""
    return lake.sel(run=sorted(set(np.atleast_1d(lake.index.run).tolist()), key=natural_key))


def _stated_index(lake: Lake) -> xr.Dataset:
    """Return the index without the amplitudes that are only derived, which are no CMD labels."""
    selection = lake._selection
    stated = {name for run in selection.runs for name in run.parameters}
    return lake.index.drop_vars(suite_amplitudes(selection.suite).keys() - stated, errors="ignore")


def _arrays_by_path(
    result: xr.Dataset, folder: Path, suite_and_set: str, listed: ListedOutputs | None
) -> dict[Path, da.Array]:
    """Return the lazy array, over (run, ...), of each field and snapshot, by its file's path.

    The paths are CMD's `.npy` names in `folder`. Raises a UsageError if two snapshots would share
    one.
    """
    result = result.expand_dims([dim for dim in ("run", "snapshot") if dim not in result.dims])
    outputs = [result.isel(snapshot=n) for n in range(result.sizes["snapshot"])]
    endings = [_file_ending(output, listed) for output in outputs]
    if len(set(endings)) < len(endings):
        raise UsageError(f"Two snapshots would share a file name, among {listing(endings)}.")
    kind = "Maps" if "slab" in result.dims else "Grids"
    return {
        folder / f"{kind}_{field}_{suite_and_set}_{ending}.npy": array.data
        for output, ending in zip(outputs, endings, strict=True)
        for field, array in output.items()
    }


def _file_ending(output: xr.Dataset, listed: ListedOutputs | None) -> str:
    """Return the end of a snapshot's file names, like "z=0.00" for maps or "128_z=0.0" for grids.

    Runs differ slightly in redshift, so the release's outputs are named by their nominal one.
    """
    number = int(output.snapshot)
    z = abs(1 / listed.scale_factors[number] - 1 if listed else float(output.redshift.median()))
    if "slab" in output.dims:
        return f"z={z:.2f}"
    # CMD's grids have one decimal. Only the output nearest to that redshift may take such a name.
    is_nearest = listed and listed.number_at(1 / (1 + round(z, 1))) == number
    return f"{output.attrs['pixels']}_z={round(z, 1 if is_nearest else 2)}"


def _label_texts(index: xr.Dataset, runs: list[str]) -> dict[str, str]:
    """Return the contents of CMD's label file for `runs` and of its sidecar, as ".txt" and ".json".

    The label file has a line of parameters for each run, and the sidecar names its rows and
    columns. `index` is the `Lake.index` of one set. A run that lacks a parameter raises a
    MissingDataError.
    """
    rows = [np.atleast_1d(index.run).tolist().index(run) for run in runs]
    set_name = str(np.atleast_1d(index.set)[0])
    values = {
        str(name): np.atleast_1d(coord)[rows]
        for name, coord in index.coords.items()
        if name not in _NOT_PARAMETERS
    }
    # No header gives sigma8. Keeping it as a column exposes a run that has no row in a table.
    known = [name for name, row in values.items() if name == "sigma8" or np.isfinite(row).any()]
    columns = _label_columns(known, set_name)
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


def _label_columns(known: list[str], set_name: str) -> list[str]:
    """Return the parameters to write as labels, in order, from those that are `known`.

    If CMD's usual six are all known they come first, and the sets LH, CV and EX get no others.
    Otherwise `known` is returned as it is.
    """
    if not set(SIX_PARAMETER_LABELS) <= set(known):
        return known
    return (
        SIX_PARAMETER_LABELS
        if set_name in SIX_PARAMETER_SETS
        else list(dict.fromkeys(SIX_PARAMETER_LABELS + known))
    )


def _changed_files(texts: dict[Path, str]) -> list[Path]:
    """Return the paths that already exist with other contents than their `texts`.

    A label file with the same contents is no conflict, since it may serve several exports.
    """
    changed = []
    for path, text in texts.items():
        with report_write_errors(path):
            if path.exists() and path.read_bytes() != text.encode():
                changed.append(path)
    return changed


def _check_none_mislabelled(
    folder: Path, cmd_suite: str, set_name: str, replaced: dict[Path, da.Array]
) -> None:
    """Raise a UsageError if `folder` has maps or grids of this set that are not to be `replaced`.

    They would stay beside new labels, which are not theirs.
    """
    suite_and_set = re.escape(f"{cmd_suite}_{set_name}")
    pattern = re.compile(rf"(Maps|Grids)_.+(?<!_Nbody)_{suite_and_set}_(\d+_)?z=.*")
    earlier = (path for path in sorted(folder.glob("*.npy")) if pattern.fullmatch(path.name))
    if kept := [path.name for path in earlier if path not in replaced]:
        raise UsageError(
            f"{folder} contains labels of other runs of {set_name}, and new ones would mislabel "
            f"{listing(kept, 3)}. Choose another folder."
        )


def _write_files(
    folder: Path,
    texts: dict[Path, str],
    arrays: dict[Path, da.Array],
    provenances: dict[Path, str],
    item_dims: int,
    overwrite: bool,
) -> None:
    """Compute `arrays`, and only then put them in `folder` with their labels and provenance.

    `item_dims` is the number of dimensions of one map or grid. Each dictionary is by the file's
    final path. Without `overwrite`, an existing array or a label file with other contents raises a
    UsageError.
    """

    def check_paths() -> None:
        """Raise a UsageError if an array, or a label file that differs, may not be replaced."""
        for path in [*arrays, *_changed_files(texts)]:
            check_output_path(path, overwrite)

    check_paths()
    with staging_folder(folder, sum(int(array.nbytes) for array in arrays.values())) as staging:
        paths = enumerate([*texts, *provenances, *arrays])
        drafts = {path: staging / f"{n}-{path.name}" for n, path in paths}
        for path, text in (texts | provenances).items():
            drafts[path].write_text(text, encoding="utf-8")
        _store_as_npy({drafts[path]: array for path, array in arrays.items()}, item_dims)
        check_paths()  # another export may have finished in the meantime
        # In this order, even a crash leaves no array beside the wrong labels.
        for path in arrays:
            path.unlink(missing_ok=True)
        for path, draft in drafts.items():
            path.parent.mkdir(exist_ok=True)
            draft.replace(path)


def _store_as_npy(arrays: dict[Path, da.Array], item_dims: int) -> None:
    """Compute lazy arrays together, and save each as a `.npy` file with its leading axes merged.

    The last `item_dims` axes are kept. Each block is written by the worker that computed it.
    """
    targets = []
    for path, array in arrays.items():
        shape = int(np.prod(array.shape[:-item_dims])), *array.shape[-item_dims:]
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            targets.append(_NpyTarget(path, file.tell(), array.shape))
    da.store(list(arrays.values()), targets, lock=False)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _NpyTarget:
    """A `.npy` file whose header is written, as a target that `dask.array.store` can fill.

    It uses plain writes, which raise an error on a full disk where a memory map would crash.
    """

    path: Path
    header_bytes: int
    shape: tuple[int, ...]

    def __setitem__(self, region: tuple[slice, ...], block: np.ndarray) -> None:
        """Write `block` at `region` of the array, which must be contiguous in the file."""
        first = np.ravel_multi_index([span.start for span in region], self.shape)
        last = np.ravel_multi_index([span.stop - 1 for span in region], self.shape)
        assert last - first + 1 == block.size, "a block must be one stretch of the file"
        with self.path.open("r+b") as file:
            file.seek(self.header_bytes + int(first) * block.itemsize)
            file.write(np.ascontiguousarray(block).data)
