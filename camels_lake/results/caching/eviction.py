"""Keeping a cache's large arrays within its cap."""

import heapq
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import LakeError, ResourceError, byte_size
from camels_lake.results.caching.layout import FOLDER, LargeFolder, large_folders
from camels_lake.results.dependencies import irreplaceable_boxes
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder, Storage

_LAKES = f"{FOLDER}/lakes"  # by ID, the path of each other lake that has results here
# A process lists the cache again after adding this share of the cap, to see what others added.
_UNSEEN_SHARE = 0.01


@dataclass(frozen=True)
class CacheLocation:
    """Where a cache is, and how many bytes of large arrays it may hold."""

    storage: Storage
    cap: float


class _CacheInventory:
    """What one process knows of a cache: its last listing, and its own changes since."""

    def __init__(self, place: CacheLocation, lake: Storage, lake_id: str) -> None:
        self._storage, self._cap = place.storage, place.cap
        self._lake, self._lake_id = lake, lake_id
        self.lock = threading.Lock()
        self._allowance = 0.0  # bytes that may be added before the next listing
        self._room = 0.0
        self._queue: list[tuple[bool, int, LargeFolder]] = []  # a heap: final, last use, folder
        self._uses: dict[str, int] = {}  # by token, where a use is known to follow the writing
        self._logs: list[
            CommitLog
        ] = []  # of the lakes that have results here, once the cache is full
        self._spared: set[str] = set()

    def add(self, folder: LargeFolder) -> None:
        """Evict as much as `folder` needs."""
        if folder.size > self._allowance or (folder.size > self._room and self._lakes_changed()):
            self._refresh_listing(folder.size)
        if not self._evict_for(folder) and folder.final and folder.size <= self._cap:
            self._refresh_listing(
                folder.size
            )  # other processes may have evicted all that this one knew of
        if not self._evict_for(folder):
            raise self._no_space_error(folder)
        self._room -= folder.size
        self._allowance -= folder.size
        heapq.heappush(self._queue, (folder.final, folder.written, folder))

    def _evict_for(self, folder: LargeFolder) -> bool:
        """Make room for a folder. Evicts nothing in vain."""
        while folder.size > self._room and self._can_free(folder):
            self._evict_next()
        return folder.size <= self._room

    def _no_space_error(self, folder: LargeFolder) -> ResourceError:
        """The message holds nothing that changes, so that one warning covers a sweep."""
        cause = f"is capped at {byte_size(self._cap)}. Raise cache_size"
        if folder.size <= self._cap:
            cause = "is on a disk that is nearly full. Free some of it, or name another with cache="
        return ResourceError(
            f"A result of {byte_size(folder.size)} does not fit in the cache at "
            f"{self._storage.location}, which {cause}."
        )

    def _refresh_listing(self, size: int) -> None:
        storage, folders = self._storage, large_folders(self._storage)
        # Half of the free disk is left for the lake's own data.
        free = storage.free_bytes() / 2
        self._logs, self._allowance = [], 0
        if min(self._cap - _bytes_in(folders), free) < size:
            self._find_protected_boxes()
            folders = [f for f in folders if not (f.final and f.box in self._spared)]
        self._room = min(self._cap - _bytes_in(folders), free)
        self._uses = {f.token: self._uses[f.token] for f in folders if f.token in self._uses}
        self._queue = [(f.final, self._uses.get(f.token, f.written), f) for f in folders]
        heapq.heapify(self._queue)
        if isinstance(self._lake, Folder) and self._lake.location != storage.location:
            storage.replace(f"{_LAKES}/{self._lake_id}", os.fsencode(self._lake.root))
        self._allowance = size + min(self._cap, self._room + _bytes_in(folders)) * _UNSEEN_SHARE

    def _find_protected_boxes(self) -> None:
        """Find the boxes whose results here may be the only copies, since `drop` never saw them."""
        storage = self._storage
        try:
            paths = filter(None, (storage.read(entry.key) for entry in storage.entries(_LAKES)))
            others = [Folder(Path(os.fsdecode(bytes(path)))) for path in paths]
            lakes = {lake.location: lake for lake in (*others, storage, self._lake)}
            self._logs = list(filter(None, map(CommitLog.find, lakes.values())))
        except LakeError as error:
            raise ResourceError(
                f"The cache at {storage.location} is full. Nothing is evicted, since a lake that "
                f"may rely on it cannot be read: {error}"
            ) from error
        self._spared = set().union(*map(irreplaceable_boxes, self._logs))

    def _lakes_changed(self) -> bool:
        """Return whether a box may have been dropped without this process knowing."""
        return not self._logs or not all(log.is_latest() for log in self._logs)

    def _can_free(self, folder: LargeFolder) -> bool:
        room = self._room
        for final, _, held in self._queue:
            if folder.final or not final:  # a step never displaces a final result
                room += held.size
                if room >= folder.size:
                    return True
        return False

    def _evict_next(self) -> None:
        """Evict the least recently used. A folder's last use is read only when its turn comes."""
        final, used, folder = heapq.heappop(self._queue)
        if (latest := self._last_use(folder)) is None:
            return  # another process evicted it, and took its room
        if latest > used:
            self._uses[folder.token] = latest
            heapq.heappush(self._queue, (final, latest, folder))
        else:
            self._storage.delete(folder.path)
            self._room += folder.size

    def _last_use(self, folder: LargeFolder) -> int | None:
        """Return microseconds since 1970, or None if the folder is gone."""
        times = [int(file.modified * 1e6) for file in self._storage.entries(f"{folder.path}/0")]
        if not times:
            return folder.written if self._storage.folders(folder.path) else None
        return folder.written if self._storage.is_remote else max(times)  # S3 marks no use


_inventories: dict[tuple[str, float, str], _CacheInventory] = {}
os.register_at_fork(after_in_child=_inventories.clear)  # a child may copy a lock that is held


def make_room(place: CacheLocation, folder: LargeFolder, lake: Storage, lake_id: str) -> None:
    """Evict steps, then the least recently used results, until `folder` fits.

    Raises `ResourceError` if it cannot. Results of dropped data neither go nor count.
    """
    name = place.storage.location, place.cap, lake_id
    inventory = _inventories.setdefault(name, _CacheInventory(place, lake, lake_id))
    with inventory.lock:
        inventory.add(folder)


def _bytes_in(folders: list[LargeFolder]) -> int:
    return sum(folder.size for folder in folders)


def cached_bytes(storage: Storage) -> int:
    """Return the size of a cache's large arrays, before compression."""
    return _bytes_in(large_folders(storage))
