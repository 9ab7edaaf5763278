"""Eviction: keeping the total size of a cache's large arrays within its limit."""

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

# Each other lake that caches results here writes its path to a file in this folder, named by ID.
_LAKES = f"{FOLDER}/lakes"
# A process lists the cache again after adding this share of the limit, to see what others added.
_UNSEEN_SHARE = 0.01


@dataclass(frozen=True)
class CacheLocation:
    """A storage that results are cached in, and `cap`, the most bytes of large arrays allowed."""

    storage: Storage
    cap: float


class _CacheInventory:
    """What one process knows of a cache's contents: its last listing, and its own changes since."""

    def __init__(self, location: CacheLocation, lake: Storage, lake_id: str) -> None:
        """Start with an empty inventory. The cache is first listed when a folder is added."""
        self._storage, self._cap = location.storage, location.cap
        self._lake, self._lake_id = lake, lake_id
        self.lock = threading.Lock()
        self._allowance = 0.0  # bytes that may be added before the next listing
        self._free_bytes = 0.0  # that can be added without evicting anything
        # A heap of (is final, last use, folder), with the next to be evicted first.
        self._queue: list[tuple[bool, int, LargeFolder]] = []
        # By token, for the folders that are known to have been used since they were written.
        self._last_uses: dict[str, int] = {}
        # The logs of the lakes that have results here. They are read once the cache is full.
        self._logs: list[CommitLog] = []
        self._protected_boxes: set[str] = set()

    def add(self, folder: LargeFolder) -> None:
        """Reserve space for a new folder, evicting others as needed, or raise `ResourceError`."""
        must_evict = folder.size > self._free_bytes
        if folder.size > self._allowance or (must_evict and self._lakes_changed()):
            self._refresh_listing(folder.size)
        if not self._evict_for(folder) and folder.final and folder.size <= self._cap:
            # Other processes may have evicted all the folders that this one knew of.
            self._refresh_listing(folder.size)
        if not self._evict_for(folder):
            raise self._no_space_error(folder)
        self._free_bytes -= folder.size
        self._allowance -= folder.size
        heapq.heappush(self._queue, (folder.final, folder.written, folder))

    def _evict_for(self, folder: LargeFolder) -> bool:
        """Evict folders until `folder` fits, and return whether it does.

        Nothing is evicted if that could not free enough space.
        """
        while folder.size > self._free_bytes and self._can_free(folder):
            self._evict_next()
        return folder.size <= self._free_bytes

    def _no_space_error(self, folder: LargeFolder) -> ResourceError:
        """Return the error for a folder that does not fit in the cache.

        The message has no figure that changes between boxes, so that one warning covers a sweep.
        """
        cause = f"is capped at {byte_size(self._cap)}. Raise cache_size"
        if folder.size <= self._cap:
            cause = "is on a disk that is nearly full. Free some of it, or name another with cache="
        return ResourceError(
            f"A result of {byte_size(folder.size)} does not fit in the cache at "
            f"{self._storage.location}, which {cause}."
        )

    def _refresh_listing(self, size: int) -> None:
        """List the cache again to reset the queue and free space, before adding `size` bytes.

        Nothing is evicted. If those bytes do not fit, results of dropped data are left out of the
        queue and the count. A lake that caches outside itself also writes its path into the cache,
        for other lakes to find.
        """
        storage, folders = self._storage, large_folders(self._storage)
        # Half of the free disk is left for the lake's own data.
        usable_disk = storage.free_bytes() / 2
        self._logs, self._allowance = [], 0
        if min(self._cap - _bytes_in(folders), usable_disk) < size:
            self._find_protected_boxes()
            folders = [f for f in folders if not (f.final and f.box in self._protected_boxes)]
        self._free_bytes = min(self._cap - _bytes_in(folders), usable_disk)
        self._last_uses = {
            f.token: self._last_uses[f.token] for f in folders if f.token in self._last_uses
        }
        self._queue = [(f.final, self._last_uses.get(f.token, f.written), f) for f in folders]
        heapq.heapify(self._queue)
        if isinstance(self._lake, Folder) and self._lake.location != storage.location:
            storage.replace(f"{_LAKES}/{self._lake_id}", os.fsencode(self._lake.root))
        capacity = min(self._cap, self._free_bytes + _bytes_in(folders))
        self._allowance = size + capacity * _UNSEEN_SHARE

    def _find_protected_boxes(self) -> None:
        """Set `_protected_boxes` to the boxes with dropped data, in any lake using this cache.

        Their results here may be the only copies, if `drop` was not told about this cache. The
        lakes' logs are kept in `_logs`. Raises `ResourceError` if one cannot be read.
        """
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
        self._protected_boxes = set().union(*map(irreplaceable_boxes, self._logs))

    def _lakes_changed(self) -> bool:
        """Return whether any lake may have dropped data since this process last read its log.

        That is so if any log has new entries, or if none has been read since the last listing.
        """
        return not self._logs or not all(log.is_latest() for log in self._logs)

    def _can_free(self, folder: LargeFolder) -> bool:
        """Return whether evicting all that `folder` may displace would make enough space for it.

        A final result may displace anything in the queue, and an intermediate step only other
        steps.
        """
        available = self._free_bytes
        for final, _, queued in self._queue:
            if folder.final or not final:  # a step never displaces a final result
                available += queued.size
                if available >= folder.size:
                    return True
        return False

    def _evict_next(self) -> None:
        """Evict the first folder in the queue, or move it back if it has been used meanwhile.

        A folder's time of last use is read only when its turn comes.
        """
        final, used, folder = heapq.heappop(self._queue)
        if (latest := self._last_use(folder)) is None:
            return  # another process evicted it, and used the space itself
        if latest > used:
            self._last_uses[folder.token] = latest
            heapq.heappush(self._queue, (final, latest, folder))
        else:
            self._storage.delete(folder.path)
            self._free_bytes += folder.size

    def _last_use(self, folder: LargeFolder) -> int | None:
        """Return when a folder was last used, in microseconds since 1970, or None if it is gone.

        An object store does not record use, so there it is the time at which the folder was
        written.
        """
        times = [int(file.modified * 1e6) for file in self._storage.entries(f"{folder.path}/0")]
        if not times:
            return folder.written if self._storage.folders(folder.path) else None
        # An object store does not record when a file is used.
        return folder.written if self._storage.is_remote else max(times)


_inventories: dict[tuple[str, float, str], _CacheInventory] = {}
# A forked child could otherwise inherit a lock that is held.
os.register_at_fork(after_in_child=_inventories.clear)


def make_room(location: CacheLocation, folder: LargeFolder, lake: Storage, lake_id: str) -> None:
    """Evict steps, then the least recently used results, until `folder` fits in a cache.

    Raises `ResourceError` if it cannot fit. Results of dropped data are never evicted, and do not
    count against the limit.
    """
    name = location.storage.location, location.cap, lake_id
    inventory = _inventories.setdefault(name, _CacheInventory(location, lake, lake_id))
    with inventory.lock:
        inventory.add(folder)


def _bytes_in(folders: list[LargeFolder]) -> int:
    """Return the total size of these folders' arrays in bytes, before compression."""
    return sum(folder.size for folder in folders)


def cached_bytes(storage: Storage) -> int:
    """Return the total size of a cache's large arrays in bytes, before compression."""
    return _bytes_in(large_folders(storage))
