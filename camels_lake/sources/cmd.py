"""The map arrays of the CAMELS Multifield Dataset (CMD), each of which holds a whole set."""

import functools
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, outlook_of
from camels_lake.schema.header import TableHeader
from camels_lake.schema.suites import RELEASE, nbody_name
from camels_lake.sources.arrival import noting_arrival
from camels_lake.sources.cmd_remote import END_PIXELS, RemoteMaps, mirror
from camels_lake.sources.cmd_rows import Rows, Stack, rows_of
from camels_lake.sources.downloads import standing_in
from camels_lake.sources.files import Files, entries_of
from camels_lake.sources.remote import Remote
from camels_lake.sources.tables import Row
from camels_lake.sources.tabular import Deferred, Fields, Tabular

_NAME = re.compile(
    r"Maps_(?P<field>.+?)_(?P<tag>(?P<nbody>Nbody_)?(?P<suite>[^_]+))_(?P<set>[^_]+)"
    r"_z=(?P<z>\d+\.\d+)\.npy"
)
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_SPARSE = "Mstar"  # no other field has a long stretch of exact zeros

Key = tuple[str, str, str]


class SetError(SourceError):
    """The arrays of one set cannot be used, which matters only if that set is wanted."""

    def __init__(self, error: SourceError, stack: Stack) -> None:
        super().__init__(str(error), outlook=outlook_of(error))
        self.suite, self.set = stack.suite, stack.set


def _stacks(folder: Path, remote: Remote | None) -> list[Stack]:
    arrays = defaultdict(list)
    for name in remote.listing(folder) if remote else (e.name for e in entries_of(folder)):
        if match := _NAME.fullmatch(name):
            suite = RELEASE.cmd_suites.get(match["suite"], match["suite"])
            suite = nbody_name(suite) if match["nbody"] else suite
            arrays[suite, match["set"], match["tag"]].append(folder / name)
    return [
        Stack(suite, set_name, tuple(paths), folder / f"params_{set_name}_{tag}.txt")
        for (suite, set_name, tag), paths in arrays.items()
    ]


def _rows(stack: Stack, volume: str | None, remote: Remote | None) -> Rows:
    version = remote or Files((*stack.paths, *stack.descriptions(volume))).signature()
    return _remembered_rows(stack, volume, version)


@functools.lru_cache(maxsize=32)  # each of a set's thousand runs asks
def _remembered_rows(stack: Stack, volume: str | None, version: str | Remote) -> Rows:
    if isinstance(version, str):
        with noting_arrival(Files(stack.paths)):
            return rows_of(stack, _common_shape(stack.paths), volume)
    with tempfile.TemporaryDirectory() as name, standing_in(stack.labels, Path(name)):
        local = mirror(version, stack, volume, Path(name))
        return rows_of(local, _common_shape(local.paths), volume)


def runs_in(
    folder: Path,
    volume: str | None,
    remote: Remote | None = None,
    wants: Callable[[str, str], bool] = lambda word, name: True,
) -> Iterator[tuple[str, str, str, str] | SetError]:
    """Suite, volume, set and name of each run. `volume` serves where the files do not tell."""
    for stack in _stacks(folder, remote):
        if not (wants("suite", stack.suite) and wants("set", stack.set)):
            continue
        try:
            rows = _rows(stack, volume, remote)
        except SourceError as error:
            yield SetError(error, stack)
        else:
            yield from ((stack.suite, rows.volume, stack.set, name) for name in rows.places)


def _holding(folder: Path, run: Key, remote: Remote | None) -> Iterator[tuple[Stack, Rows]]:
    suite, volume, name = run
    if remote and folder.name == name:  # a run's own folder is not worth a request
        return
    for stack in _stacks(folder, remote):
        if stack.suite == suite and name.startswith(f"{stack.set}_"):
            try:
                rows = _rows(stack, volume, remote)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    raise
                continue  # `runs_in` has reported it, once for the whole set
            if rows.volume == volume and name in rows.places:
                yield stack, rows


def find_maps(folder: Path, run: Key, remote: Remote | None = None) -> list[Files]:
    found: list[Files] = []
    kind = functools.partial(RemoteMaps, remote=remote) if remote else Files
    for stack, rows in _holding(folder, run, remote):
        outputs = defaultdict(list)
        for path in stack.paths:
            outputs[_word(path, "z")].append(path)
        share = rows.places[run[2]], rows.length
        found += [kind(tuple(paths), stem=z, share=share) for z, paths in outputs.items()]
    return found


def label_row(
    folders: tuple[Path, ...], run: Key, remote: Remote | None
) -> tuple[Row, Path | None]:
    """A run's parameters from a label file in one of its folders, and that file."""
    for folder in folders:
        if remote or any(folder.glob("params_*.txt")):
            for stack, rows in _holding(folder, run, remote):
                if rows.labels:
                    return rows.labels[rows.places[run[2]]], stack.labels
    return {}, None


def probe_maps(files: Files) -> TableHeader:
    return TableHeader(1 / (1 + float(files.stem)))


def read_maps(files: Files) -> Tabular:
    """Each field's maps end to end, in one table. The header's `totals` is (slabs, pixels)."""
    (row, runs), (maps, pixels, _) = files.share, _common_shape(files.paths)
    each = maps // runs
    fields: Fields = {}
    for path in files.paths:
        load = functools.partial(_load, path, slice(row * each, (row + 1) * each))
        fields[_word(path, "field")] = Deferred((each * pixels**2,), _header(path)[1], load)
    header = TableHeader(probe_maps(files).a, totals=(each // 3, pixels))
    # A chunk is a map, since a training loader reads them one at a time.
    return Tabular(header, {"maps": fields}, chunk_rows={"maps": pixels**2})


def _word(path: Path, word: str) -> str:
    match = _NAME.fullmatch(path.name)
    assert match is not None
    return match[word]


def _header(path: Path) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of an array of maps that is all there."""
    try:
        with path.open("rb") as file:
            shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(file)](file)
            start, size = file.tell(), file.seek(0, os.SEEK_END)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError) as error:
        raise UnfinishedError(f"{path} is not a NumPy array. Download it again.") from error
    if dtype.kind != "f" or len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        raise SourceError(f"{path} holds {dtype} of shape {shape}, not square maps of floats.")
    if size != (whole := start + math.prod(shape) * dtype.itemsize):
        raise UnfinishedError(
            f"{path} has {size:,} bytes, but its header calls for {whole:,}. Download it again."
        )
    if _has_blank(path, _mapped(path)[-1:]):
        raise UnfinishedError(f"{path} ends in zeros, as after an unfinished download.")
    return shape, dtype.newbyteorder("=")


def _common_shape(paths: tuple[Path, ...]) -> tuple[int, ...]:
    first, *others = (_header(path)[0] for path in paths)
    for path, shape in zip(paths[1:], others, strict=True):
        if shape != first:
            raise SourceError(
                f"{path} has shape {shape}, but {paths[0].name} has {first}. Move one away."
            )
    return first


def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _has_blank(path: Path, maps: np.ndarray) -> bool:
    """A stopped download can leave a file of full length, with zeros where it never wrote."""
    ends = maps.reshape(len(maps), -1)[:, -END_PIXELS:]
    dense = _word(path, "field") != _SPARSE and ends.shape[1] == END_PIXELS
    return dense and not ends.any(axis=1).all()


def _load(path: Path, maps: slice) -> np.ndarray:
    mapped = _mapped(path)[maps]
    values = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    if _has_blank(path, values):
        raise UnfinishedError(
            f"{path} has blanks in maps {maps.start} to {maps.stop - 1}, as after an unfinished "
            "download."
        )
    return values.reshape(-1)
