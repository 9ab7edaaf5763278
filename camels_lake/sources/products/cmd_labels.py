"""Work out which volume a set's CMD map arrays show, and which run each of their rows is.

The arrays state neither, so this uses their label file, their path and the set's parameter table.
A "row" is one run's line in the label file, and the block of consecutive maps that goes with it.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, counted
from camels_lake.schema.maps import SIX_PARAMETER_LABELS, SIX_PARAMETER_SETS, SMOOTHING
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import (
    RELEASE,
    RUN_NAME,
    VOLUME_NAME,
    fiducial_names,
    hydro_name,
    known_parameters,
    nominal_box_size,
    released_run_count,
    unnamed_columns,
)
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.formats.small_text import read_lines, read_numbers
from camels_lake.sources.layout import tree_name
from camels_lake.sources.parameter_files import candidate_table_paths
from camels_lake.sources.parameter_tables import (
    ParameterRow,
    apply_suite_corrections,
    find_parameter_row,
    read_parameter_table,
)

_ONE_PARAMETER_SET = RELEASE.one_parameter.set
_COSMOLOGY_LABELS = SIX_PARAMETER_LABELS[:2]  # Every label file starts with these two columns.


@dataclass(frozen=True)
class MapSetFiles:
    """The map arrays of one set of one suite in one folder, and the path of their label file."""

    suite: str
    set: str
    paths: tuple[Path, ...]
    label_path: Path  # This file need not exist.
    filesystem: FileSystem
    has_grids: bool  # The arrays have one 3D grid for each run, and not maps along three axes.

    @property
    def sidecar_path(self) -> Path:
        """The path of the JSON file that an export from a lake writes beside its label file."""
        return self.label_path.with_suffix(".json")

    @property
    def volume_in_path(self) -> str | None:
        """The volume that one of the three nearest enclosing folders is named after, or None."""
        return next(filter(VOLUME_NAME.fullmatch, self.label_path.parts[:-5:-1]), None)

    def find_parameter_table(self, volume: str) -> Path | None:
        """Return the path of the set's parameter table for a volume, or None if there is none."""
        paths = candidate_table_paths(self.label_path.parent, self.suite, volume, self.set)
        return next(filter(self.filesystem.is_file, paths), None)

    def metadata_paths(self, volume: str | None) -> list[Path]:
        """Return the existing label, sidecar and table files that `identify_rows` may read."""
        volumes = filter(None, dict.fromkeys([*RELEASE.cmd_volumes, self.volume_in_path, volume]))
        tables = (self.find_parameter_table(each) for each in volumes)
        labels = filter(self.filesystem.is_file, (self.label_path, self.sidecar_path))
        return [*labels, *filter(None, tables)]

    def error(self, problem: str) -> SourceError:
        """Return a `SourceError` that reports a problem under the name of the first array."""
        return SourceError(f"{self.paths[0]}: {problem}")


class MapSetRows(NamedTuple):
    """The volume of a map set, and which run each of its rows is."""

    volume: str
    row_count: int
    row_of_run: dict[str, int]
    labels: list[ParameterRow]  # The parameters of each row. Empty without a label file.


class _Sidecar(msgspec.Struct):
    """The JSON file in which an export from a lake names its volume, label columns and runs."""

    volume: str
    columns: list[str]
    runs: list[str]


def identify_rows(map_set: MapSetFiles, shape: tuple[int, ...], volume: str | None) -> MapSetRows:
    """Return the volume, runs and labels of a map set whose arrays have the given shape.

    `volume` is assumed if the files do not show theirs. Raises `SourceError` rather than guess
    which runs the rows are.
    """
    values, sidecar = _read_labels(map_set), _read_sidecar(map_set)
    count: int | None
    if sidecar:
        count, volume = len(sidecar.runs), sidecar.volume
    else:
        count = None if values is None else len(values)
        if map_set.has_grids:
            volume = _volume_of_grids(map_set, volume)
        else:
            volume = _infer_volume(map_set, shape, count) or volume
    if volume is None:
        raise map_set.error(f"the volume of maps of shape {shape} is unknown. Name the --volume.")

    map_count = shape[0]
    if map_set.has_grids:
        count = map_count if count is None else count
        fits = map_count == count
        problem = f"grids are not one for each of the {counted(count, 'run')} of its labels"
    elif count is None:
        maps_per_run = _maps_per_run(volume)
        count = map_count // maps_per_run if maps_per_run else 0
        fits = count > 0 and map_count == count * maps_per_run
        problem = f"maps cannot be divided among three axes and whole runs of {volume}"
    else:
        fits = map_count % (3 * count) == 0
        runs = counted(count, "run")
        problem = f"maps cannot be divided among three axes and the {runs} of its labels"
    if not fits:
        advice = f"Put the right {map_set.label_path.name} beside it."
        raise map_set.error(f"{map_count:,} {problem}. {advice}")

    labels: list[ParameterRow] = []
    if values is not None:
        if sidecar and values.shape != (count, len(sidecar.columns)):
            raise SourceError(
                f"{map_set.label_path} lacks the rows or columns of {map_set.sidecar_path.name}."
            )
        columns = sidecar.columns if sidecar else _label_names(map_set, values.shape[1])
        labels = [
            apply_suite_corrections(
                dict(zip(columns, row, strict=True)), map_set.set, map_set.suite
            )
            for row in values[:, : len(columns)].tolist()
        ]
    names = sidecar.runs if sidecar else _run_names(map_set, volume, count, values, labels)
    # In reverse, so that a run which has several rows (the fiducial one) keeps its first.
    row_of_run = {name: row for row, name in reversed(list(enumerate(names)))}
    return MapSetRows(volume, count, row_of_run, labels)


def _read_labels(map_set: MapSetFiles) -> np.ndarray | None:
    """Return the label file's numbers over (row, column), or None if there is no such file.

    Incomplete or non-finite rows raise `UnfinishedError`.
    """
    if not map_set.filesystem.is_file(map_set.label_path):
        return None
    values, cut_line = read_numbers(map_set.label_path, filesystem=map_set.filesystem)
    if cut_line or values.shape[1] < len(_COSMOLOGY_LABELS) or not np.isfinite(values).all():
        raise UnfinishedError(
            f"{map_set.label_path} has incomplete rows of parameters. Download it again."
        )
    return values


def _read_sidecar(map_set: MapSetFiles) -> _Sidecar | None:
    """Return the checked contents of the map set's JSON sidecar, or None if it has none.

    Raises `SourceError` if it is unreadable, or does not list distinct runs of the set.
    """
    if not map_set.filesystem.is_file(map_set.sidecar_path):
        return None
    lines = read_lines(map_set.sidecar_path, limits.TABLE.most, map_set.filesystem)
    try:
        sidecar = msgspec.json.decode("\n".join(lines), type=_Sidecar)
    except msgspec.MsgspecError as error:
        raise SourceError(f"Cannot read {map_set.sidecar_path}: {error}.") from error
    all_in_set = all(
        RUN_NAME.fullmatch(run) and run.startswith(f"{map_set.set}_") for run in sidecar.runs
    )
    if not (all_in_set and sidecar.runs) or len(set(sidecar.runs)) < len(sidecar.runs):
        raise SourceError(f"{map_set.sidecar_path} does not list distinct runs of {map_set.set}.")
    return sidecar


def _maps_per_run(volume: str) -> int:
    """Return how many maps CMD has of each run of a volume, or 0 for an unknown volume."""
    return (
        3 * round(nominal_box_size(volume) / SMOOTHING.slab_thickness)
        if volume in RELEASE.cmd_volumes
        else 0
    )


def _infer_volume(map_set: MapSetFiles, shape: tuple[int, ...], count: int | None) -> str | None:
    """Return the volume in a map set's path, or else the first that fits its arrays, or None.

    `count` is the number of runs, if a label file gives it.
    """

    def fits(volume: str) -> bool:
        """Return whether the arrays could be of this volume.

        Without `count`, only the pixels per side must match the volume's name. With it, the maps
        per run must match, and either the pixels do too or the volume has a parameter table.
        """
        has_usual_pixels = volume.endswith(f"n{shape[1]}")
        if count is None:
            return has_usual_pixels
        return shape[0] == count * _maps_per_run(volume) and (
            has_usual_pixels or bool(map_set.find_parameter_table(volume))
        )

    return map_set.volume_in_path or next(filter(fits, RELEASE.cmd_volumes), None)


def _volume_of_grids(map_set: MapSetFiles, stated: str | None) -> str | None:
    """Return the volume of a set's grids, whose shape does not show it, or None.

    Their path decides, or else a table in their folder. In the release's own tree, the first volume
    that has their set comes next, since `stated` may only be meant to select other products there.
    """
    if map_set.volume_in_path:
        return map_set.volume_in_path
    folder, suite = map_set.label_path.parent, hydro_name(map_set.suite)
    named = [stated] if stated else []
    tables = {
        volume: path
        for volume in RELEASE.cmd_volumes
        if (path := map_set.find_parameter_table(volume))
    }
    if beside := [volume for volume, path in tables.items() if path.parent == folder]:
        return stated if stated in beside else beside[0]
    released = [v for v in RELEASE.cmd_volumes if released_run_count(suite, v, map_set.set)]
    if tree_name(folder) == PRODUCTS["cmd_grids"].tree:
        return next(iter([*released, *tables, *named]), None)
    return next(iter([*named, *tables, *released]), None)


def _label_names(map_set: MapSetFiles, width: int) -> list[str]:
    """Return the parameter names of those leading label columns whose meaning is certain."""
    if width == len(SIX_PARAMETER_LABELS) and map_set.set in SIX_PARAMETER_SETS:
        return SIX_PARAMETER_LABELS
    return unnamed_columns(map_set.suite, width) or _COSMOLOGY_LABELS


def _labels_match(label: float | np.ndarray, listed: float | np.ndarray) -> np.ndarray:
    """Return whether labels equal a table's values, element by element, allowing for rounding."""
    # Either file may have only five decimals.
    return np.isclose(label, listed, rtol=1e-3, atol=6e-6)


def _run_names(
    map_set: MapSetFiles,
    volume: str,
    count: int,
    values: np.ndarray | None,
    labels: list[ParameterRow],
) -> list[str]:
    """Return the run name of each of `count` rows, or raise `SourceError` if that is uncertain.

    Rows of the 1P set are identified by their labels. In other sets, row n is run n, which is
    checked against the parameter table if there is one.
    """
    path = map_set.find_parameter_table(volume)
    table = read_parameter_table(path, map_set.suite, map_set.filesystem) if path else {}
    released_count = released_run_count(hydro_name(map_set.suite), volume, map_set.set)
    label_file = map_set.label_path.name
    if map_set.set == _ONE_PARAMETER_SET:
        names = []  # A table's own order is no guide, since its rows may have been sorted.
        if values is not None and table:
            names = _name_1p_runs_from_table(values, table, map_set.suite)
        elif values is not None:
            names = _name_1p_runs_from_steps(values, released_count)
        if not names:
            raise map_set.error(
                f"nothing tells which runs its {count} rows are. Put {label_file} beside it, and "
                "unless that lists the whole set, also a parameter table with each of its rows."
            )
        return names
    names = [f"{map_set.set}_{row}" for row in range(count)]
    is_whole_set = released_count in (None, count)
    if not is_whole_set and not (table and labels):
        raise map_set.error(
            f"it holds {counted(count, 'run')}, but {map_set.set} has {released_count:,}, so "
            f"nothing tells which. Put {label_file} and the set's parameter table beside it."
        )
    if not table:
        return names
    for row, label in enumerate(labels):
        listed = find_parameter_row(table, names[row])
        shared = [name for name in (_COSMOLOGY_LABELS if is_whole_set else label) if name in listed]
        agrees = _labels_match(
            np.array([label[name] for name in shared]), np.array([listed[name] for name in shared])
        ).all()
        if not agrees or not (listed or is_whole_set):
            raise SourceError(
                f"Row {row} of {map_set.label_path} is not {names[row]} of {path}, so the maps are "
                "of other runs, or in another order. Replace the file that is wrong."
            )
    return names


def _name_1p_runs_from_table(
    values: np.ndarray, table: dict[str, ParameterRow], suite: str
) -> list[str]:
    """Return the name of the run in `table` that matches each row of the labels `values`.

    The result is [] if any row matches no run, or several that are not all the fiducial run.
    """
    width = values.shape[1]
    table_columns = [name for name in next(iter(table.values())) if name != "seed"]
    # Labels are in the release's order. Where that is known, the table's columns may be in any.
    for order in (SIX_PARAMETER_LABELS, list(known_parameters(suite)), table_columns):
        columns = order[:width]
        if len(columns) == width and set(columns) <= set(table_columns):
            break
    else:
        return []
    rows = [[row.get(name, np.nan) for name in columns] for row in table.values()]
    is_match = np.asarray(_labels_match(values[:, None], np.array(rows)).all(axis=2))
    if len(values) == len(table) and is_match.diagonal().all():
        return list(table)  # The order is the same, so each copy of the fiducial keeps its name.
    names = []
    for mask in is_match:
        matches = np.array(list(table))[mask].tolist()
        fiducials = fiducial_names(matches)
        if not matches or (len(matches) > 1 and len(fiducials) < len(matches)):
            return []
        names.append((fiducials or matches)[0])
    return names


def _name_1p_runs_from_steps(values: np.ndarray, released_count: int | None) -> list[str]:
    """Name the rows of a complete 1P set from their labels alone, or return [] if that fails.

    A name gives the one column that differs from the fiducial value, and by how many steps it does.
    """
    fiducial = np.array([Counter(column).most_common(1)[0][0] for column in values.T.tolist()])
    varied = values != fiducial
    if len(np.unique(values, axis=0)) != released_count or varied.sum(axis=1).max() > 1:
        return []
    names = [RELEASE.one_parameter.fiducial] * len(values)
    for row, column in zip(*varied.nonzero(), strict=True):
        levels = np.unique(values[:, column])
        step = levels.searchsorted(values[row, column]) - levels.searchsorted(fiducial[column])
        names[row] = f"{_ONE_PARAMETER_SET}_p{column + 1}_{step}".replace("-", "n")
    return names
