"""Which volume a set's CMD arrays show, and which run each row is. The arrays say neither."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.maps import SIX_PARAMETER_LABELS, SIX_PARAMETER_SETS, SMOOTHING
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.suites import (
    RELEASE,
    RUN_NAME,
    VOLUME_NAME,
    describe_suite,
    fiducial_names,
    hydro_name,
    nominal_box_size,
    released_run_count,
)
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.parameter_tables import (
    ParameterRow,
    apply_suite_corrections,
    candidate_table_paths,
    read_parameter_table,
)

_VOLUMES = sorted({volume for suite in RELEASE.suites.values() for volume in suite.volumes})
_ONE_PARAMETER = RELEASE.one_parameter.set
_COSMOLOGY = SIX_PARAMETER_LABELS[:2]  # every label file starts with these
_Exists = Callable[[Path], bool]


@dataclass(frozen=True)
class MapSetFiles:
    """The arrays of one set of one suite, in one folder."""

    suite: str
    set: str
    paths: tuple[Path, ...]
    label_path: Path  # which need not exist

    @property
    def sidecar_path(self) -> Path:
        return self.label_path.with_suffix(".json")

    @property
    def volume_in_path(self) -> str | None:
        return next(filter(VOLUME_NAME.fullmatch, self.label_path.parts[:-5:-1]), None)

    def find_parameter_table(self, volume: str, exists: _Exists = os.path.isfile) -> Path | None:
        paths = candidate_table_paths(self.label_path.parent, self.suite, volume, self.set)
        return next(filter(exists, paths), None)

    def metadata_paths(self, volume: str | None, exists: _Exists = os.path.isfile) -> list[Path]:
        """The files beside the arrays that `identify_rows` may read."""
        volumes = filter(None, dict.fromkeys([*_VOLUMES, self.volume_in_path, volume]))
        tables = (self.find_parameter_table(each, exists) for each in volumes)
        return [*filter(exists, (self.label_path, self.sidecar_path)), *filter(None, tables)]

    def error(self, problem: str) -> SourceError:
        return SourceError(f"{self.paths[0]}: {problem}")


class MapSetRows(NamedTuple):
    volume: str
    row_count: int
    row_of_run: dict[str, int]  # the row of each run
    labels: list[ParameterRow]  # of each row, if there is a label file


class _Sidecar(msgspec.Struct):
    """What an export from a lake leaves beside its labels."""

    volume: str
    columns: list[str]
    runs: list[str]


def identify_rows(stack: MapSetFiles, shape: tuple[int, ...], volume: str | None) -> MapSetRows:
    """`volume` serves where the files do not tell."""
    values, told = _read_labels(stack), _read_sidecar(stack)
    count = len(told.runs) if told else None if values is None else len(values)
    volume = told.volume if told else _volume(stack, shape, count) or volume
    if volume is None:
        raise stack.error(f"maps of shape {shape} do not tell their volume. Name the --volume.")
    count = count or shape[0] // (_maps_per_run(volume) or shape[0] + 1)
    unlabelled = values is None and not told
    if not count or shape[0] % (count * 3) or (unlabelled and shape[0] % _maps_per_run(volume)):
        runs = f"whole runs of {volume}" if unlabelled else f"the {count:,} runs of its labels"
        raise stack.error(
            f"{shape[0]:,} maps are not three axes of {runs}. Put its own {stack.label_path.name} "
            "beside it."
        )
    labels: list[ParameterRow] = []
    if values is not None:
        if told and values.shape != (count, len(told.columns)):
            raise SourceError(
                f"{stack.label_path} lacks the rows or columns of {stack.sidecar_path.name}."
            )
        columns = told.columns if told else _columns(stack, values.shape[1])
        rules, rows = describe_suite(stack.suite), values[:, : len(columns)].tolist()
        labels = [
            apply_suite_corrections(dict(zip(columns, r, strict=True)), stack.set, rules)
            for r in rows
        ]
    names = told.runs if told else _names(stack, volume, count, values, labels)
    return MapSetRows(
        volume, count, {name: row for row, name in list(enumerate(names))[::-1]}, labels
    )


def _read_labels(stack: MapSetFiles) -> np.ndarray | None:
    if not stack.label_path.exists():
        return None
    values, cut = read_numbers(stack.label_path)
    if cut or values.shape[1] < len(_COSMOLOGY) or not np.isfinite(values).all():
        raise UnfinishedError(
            f"{stack.label_path} is not whole rows of parameters. Download it again."
        )
    return values


def _read_sidecar(stack: MapSetFiles) -> _Sidecar | None:
    if not stack.sidecar_path.exists():
        return None
    try:
        told = msgspec.json.decode(stack.sidecar_path.read_text("utf-8-sig"), type=_Sidecar)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise SourceError(f"Cannot read {stack.sidecar_path}: {error}.") from error
    ours = all(RUN_NAME.fullmatch(run) and run.startswith(f"{stack.set}_") for run in told.runs)
    if not (ours and told.runs) or len(set(told.runs)) < len(told.runs):
        raise SourceError(f"{stack.sidecar_path} does not list distinct runs of {stack.set}.")
    return told


def _maps_per_run(volume: str) -> int:
    return (
        3 * round(nominal_box_size(volume) / SMOOTHING.slab_thickness) if volume in _VOLUMES else 0
    )


def _volume(stack: MapSetFiles, shape: tuple[int, ...], count: int | None) -> str | None:
    """From the path, or else from the slabs together with the pixels or a parameter table."""

    def fits(volume: str) -> bool:
        usual = volume.endswith(f"n{shape[1]}")
        if count is None:
            return usual
        return shape[0] == count * _maps_per_run(volume) and (
            usual or bool(stack.find_parameter_table(volume))
        )

    return stack.volume_in_path or next(filter(fits, _VOLUMES), None)


def _columns(stack: MapSetFiles, width: int) -> list[str]:
    """The leading columns whose meaning is certain."""
    if width == len(SIX_PARAMETER_LABELS) and stack.set in SIX_PARAMETER_SETS:
        return SIX_PARAMETER_LABELS
    if describe_suite(stack.suite).catalogued_parameters and width in (28, len(PARAMETERS)):
        return list(PARAMETERS)[:width]
    return _COSMOLOGY


def _close(label: float | np.ndarray, listed: float | np.ndarray) -> np.ndarray:
    return np.isclose(label, listed, rtol=1e-3, atol=6e-6)  # either may have five decimals


def _names(
    stack: MapSetFiles,
    volume: str,
    count: int,
    values: np.ndarray | None,
    labels: list[ParameterRow],
) -> list[str]:
    path = stack.find_parameter_table(volume)
    table = read_parameter_table(path, stack.suite) if path else {}
    released = released_run_count(hydro_name(stack.suite), volume, stack.set)
    if stack.set == _ONE_PARAMETER:
        names = []  # a table's own order is no guide, since its rows may have been sorted
        if values is not None:
            names = _by_table(values, table) if table else _by_steps(values, released)
        if not names:
            raise stack.error(
                f"nothing tells which runs its {count} rows are. That takes {stack.label_path.name}, "
                "with all of the set or with a parameter table that has each of its rows."
            )
        return names
    names, whole = [f"{stack.set}_{row}" for row in range(count)], released in (None, count)
    if not whole and not (table and labels):
        raise stack.error(
            f"it holds {count:,} runs, but {stack.set} has {released:,}, so nothing tells which. "
            f"Put {stack.label_path.name} and the set's parameter table beside it."
        )
    for row, label in enumerate(labels if table else ()):
        listed = table.get(names[row], {})
        shared = [name for name in (_COSMOLOGY if whole else label) if name in listed]
        agrees = _close(*(np.array([r[name] for name in shared]) for r in (label, listed))).all()
        if not agrees or not (listed or whole):
            raise SourceError(
                f"Row {row} of {stack.label_path} is not {names[row]} of {path}, so the maps are of "
                "other runs, or in another order. Replace the file that is wrong."
            )
    return names


def _by_table(values: np.ndarray, table: dict[str, ParameterRow]) -> list[str]:
    """The run that has each row's values. Only the fiducial run may be listed more than once."""
    width = values.shape[1]
    held = [name for name in next(iter(table.values())) if name != "seed"]
    # Labels are in the release's order. Where that is known, the table's columns may be in any.
    orders = (order[:width] for order in (SIX_PARAMETER_LABELS, list(PARAMETERS), held))
    columns = next((c for c in orders if len(c) == width and set(c) <= set(held)), None)
    if columns is None:
        return []
    rows = [[row.get(name, np.nan) for name in columns] for row in table.values()]
    same = np.asarray(_close(values[:, None], np.array(rows)).all(axis=2))
    if len(values) == len(table) and same.diagonal().all():  # then fiducials keep their names
        return list(table)
    names = []
    for matches in (np.array(list(table))[row].tolist() for row in same):
        fiducials = fiducial_names(matches)
        if not matches or (len(matches) > 1 and len(fiducials) < len(matches)):
            return []
        names.append((fiducials or matches)[0])
    return names


def _by_steps(values: np.ndarray, released: int | None) -> list[str]:
    """In a whole set, a run's name is its one varied column, and its rank from the fiducial."""
    fiducial = np.array([Counter(column).most_common(1)[0][0] for column in values.T.tolist()])
    varied = values != fiducial
    if len(np.unique(values, axis=0)) != released or varied.sum(axis=1).max() > 1:
        return []
    names = [RELEASE.one_parameter.fiducial] * len(values)
    for row, column in zip(*varied.nonzero(), strict=True):
        levels = np.unique(values[:, column])
        step = levels.searchsorted(values[row, column]) - levels.searchsorted(fiducial[column])
        names[row] = f"{_ONE_PARAMETER}_p{column + 1}_{step}".replace("-", "n")
    return names
