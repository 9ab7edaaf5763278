"""What counts towards a size limit at one moment, and which threads are using it."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from camels_lake.results.caching.cache import Cache
from camels_lake.results.dependencies import BoxKey
from camels_lake.results.entries import box_name
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.store.claims import Claim, ListedClaim, list_claims, subject_of
from camels_lake.store.log import CommitLog
from camels_lake.store.tagged_files import tagged_freeable
from camels_lake.upkeep.freeing import cached_radii

_QUEUED = "paused", "waiting"  # the kinds of claims that wait for room, in their order

# The box that each name in a cache stands for, or None if it is another lake's. By lake ID.
_named_boxes: dict[str, dict[str, BoxKey | None]] = {}


def queue_order(claim: Claim | ListedClaim) -> tuple[int, int, str]:
    """Return the key by which all processes sort the claims that wait for room."""
    return _QUEUED.index(claim.kind), claim.made, claim.key


@dataclass(frozen=True)
class DiskUsage:
    """The bytes that can be freed of each box, and the claims on the lake."""

    sizes: dict[BoxKey, int]
    claims: list[ListedClaim]  # those in force
    abandoned: list[ListedClaim]
    time: float  # the Unix time before any of this was read
    tagged: dict[
        BoxKey, list[str]
    ]  # the boxes that are left out of `sizes`, with their tags' names

    @classmethod
    def of(cls, log: CommitLog, cache: Cache, only: Collection[BoxKey] | None = None) -> Self:
        """List the claims and the radii in `cache`, and bring `log` up to date.

        With `only`, other boxes are not counted. Nor are those that a tag holds as they are, since
        freeing them would delete nothing. Boxes that have been freed cost no time.
        """
        # The claims come first: a fetch that ends meanwhile is then counted twice, and not missed.
        now, claims = time.time(), list_claims(log.storage)
        log.catch_up()
        sizes = Counter(log.freeable)
        extras = _radii_bytes(log, cache)
        for run, number in log.freeable:
            if members := log.stored_product(run, MEMBERS, number):
                extras[run, number] += members.bytes
        for (run, number), size in extras.items():
            if (stored := log.stored_product(run, SNAPSHOT, number)) and stored.transient:
                sizes[run, number] += size
        counted = {box: n for box, n in sizes.items() if n and (only is None or box in only)}
        tagged = {box: names for box, names in tagged_freeable(log).items() if box in counted}
        return cls(
            {box: size for box, size in counted.items() if box not in tagged},
            [claim for claim in claims if not claim.is_abandoned],
            [claim for claim in claims if claim.is_abandoned],
            now,
            tagged,
        )

    def _of_kind(self, *kinds: str) -> list[ListedClaim]:
        """Return the claims in force that are of these kinds."""
        return [claim for claim in self.claims if claim.kind in kinds]

    @cached_property
    def _claimed(self) -> set[str]:
        """The `subject_of` each box that is leased, or is being fetched or freed."""
        return {claim.subject for claim in self.claims}

    @cached_property
    def _freeing(self) -> dict[str, int]:
        """The bytes of each box that is being freed, by its `subject_of`."""
        return {claim.subject: claim.size for claim in self._of_kind("freeing")}

    def is_claimed(self, box: BoxKey) -> bool:
        """Return whether a box is leased, or is being fetched or freed."""
        return subject_of(*box) in self._claimed

    @property
    def being_freed(self) -> int:
        """The part of `total` that other threads are freeing."""
        return sum(self._freeing.values())

    @property
    def total(self) -> int:
        """The bytes that are stored, being fetched, or dropped but not yet deleted."""
        stored = (size for box, size in self.sizes.items() if subject_of(*box) not in self._freeing)
        return sum(stored) + self.being_freed + sum(c.size for c in self._of_kind("fetching"))

    def ahead_of(self, waiting: Claim) -> list[ListedClaim]:
        """Return the claims that get room before one that is waiting."""
        return [c for c in self._of_kind(*_QUEUED) if queue_order(c) < queue_order(waiting)]

    @cached_property
    def running_tasks(self) -> set[str]:
        """The keys of the task leases on counted bytes whose tasks are not waiting for room.

        A task also counts as waiting if another thread waits for room for a box that it has leased.
        """
        leases, queued = self._of_kind("task"), self._of_kind(*_QUEUED)
        awaited = {claim.subject for claim in queued}
        waiting = {c.thread for c in queued} | {c.thread for c in leases if c.subject in awaited}
        counted = {subject_of(*box) for box in self.sizes}
        return {c.key for c in leases if c.subject in counted and c.thread not in waiting}

    @property
    def is_nearly_idle(self) -> bool:
        """Whether nothing is being fetched or freed, and at most one task is running."""
        threads = {claim.thread for claim in self.claims if claim.key in self.running_tasks}
        return len(threads) <= 1 and not self._of_kind("fetching", "freeing")


def _radii_bytes(log: CommitLog, cache: Cache) -> Counter[BoxKey]:
    """Return the bytes of each box's cached radii, before compression."""
    folders = [folder for _, folder in cached_radii(cache)]
    boxes, names = _named_boxes.setdefault(log.lake_id, {}), {folder.box for folder in folders}
    boxes |= {box_name(log.lake_id, *box): box for box in log.freeable if names}
    if unknown := names - boxes.keys():  # the radii of a box that was ingested, or has been freed
        all_boxes = (
            (run, number)
            for run, rows in log.product_rows.get(SNAPSHOT, {}).items()
            for number in rows["snapshot"].tolist()
        )
        boxes |= dict.fromkeys(unknown) | {box_name(log.lake_id, *box): box for box in all_boxes}
    sizes: Counter[BoxKey] = Counter()
    for folder in folders:
        if box := boxes[folder.box]:
            sizes[box] += folder.size
    return sizes
