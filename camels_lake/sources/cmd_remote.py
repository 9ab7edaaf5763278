"""CMD arrays on a web server, of which only the chosen runs' maps are fetched.

The reader is shown sparse copies, which have the arrays' lengths but only the bytes that it reads.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from camels_lake.sources.cmd_rows import Stack
from camels_lake.sources.downloads import RemoteFiles, stand_in
from camels_lake.sources.remote import Remote, Stamp

_HEADER_BYTES = 4096
END_PIXELS = 4096  # of each map, which tell whether its download was finished


@dataclass(frozen=True)
class RemoteMaps(RemoteFiles):
    def _download(self, path: Path, stamp: Stamp, copy: Path) -> None:
        _copy_ends(self.remote, path, copy)
        maps, (row, runs) = np.load(copy, mmap_mode="r"), self.share
        if not maps.flags.c_contiguous:  # so a run's maps are spread over all of it
            row, runs = 0, 1
        start = maps.offset + row * maps.nbytes // runs
        with copy.open("r+b") as file:
            file.seek(start)
            self.remote.copy(path, stamp, start, start + maps.nbytes // runs, file)


def mirror(remote: Remote, stack: Stack, volume: str | None, place: Path) -> Stack:
    """Enough of a stack, under `place`, to tell which runs it holds."""
    for path in stack.descriptions(volume, remote.has):
        stand_in(path, place).write_bytes(remote.small_file(path))
    for path in stack.paths:
        _copy_ends(remote, path, stand_in(path, place))
    paths = tuple(stand_in(path, place) for path in stack.paths)
    return replace(stack, paths=paths, labels=stand_in(stack.labels, place))


def _copy_ends(remote: Remote, path: Path, copy: Path) -> None:
    end = remote.part(path, -8 * END_PIXELS, None)
    with copy.open("wb") as file:
        file.write(remote.part(path, 0, _HEADER_BYTES))
        file.seek(remote.stamp(path).size - len(end))
        file.write(end)
