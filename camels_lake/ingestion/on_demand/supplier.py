"""`LakeSource`, a lake's source with its limits, and `BoxSupplier`, which fetches for one box."""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from camels_lake.box.particles.membership import SUBFIND, membership_columns
from camels_lake.box.reader import BoxReader
from camels_lake.box.supply import Expected
from camels_lake.errors import ResourceError, byte_size
from camels_lake.execution.eager_progress import fetch_progress
from camels_lake.execution.tasks import warn_user
from camels_lake.ingestion.on_demand.costs import Allowance, FetchCost
from camels_lake.ingestion.on_demand.fetching import (
    assign_members,
    convert_here,
    cost_of_conversion,
    plan_fetch,
)
from camels_lake.ingestion.on_demand.lacking import lacking_columns
from camels_lake.ingestion.on_demand.offer import Offer
from camels_lake.ingestion.on_demand.preview import PreviewSupplier
from camels_lake.runtime.threads import may_block_pool
from camels_lake.schema.products import MEMBERS, PRODUCTS, SNAPSHOT, WHOLE_RUN
from camels_lake.store.leases import Lease, fetch_turn
from camels_lake.store.log import CommitLog, ProductKey, RunKey
from camels_lake.store.stored_products import RunContents, product_label
from camels_lake.upkeep.size_limit import SizeLimit


def product_key(reader: BoxReader, product: str) -> ProductKey:
    """Return the key under which the commit log lists one of a box's products."""
    is_whole_run = product in PRODUCTS and PRODUCTS[product].whole_run
    return reader.run.key, product, WHOLE_RUN if is_whole_run else reader.snapshot


@dataclass(frozen=True)
class LakeSource:
    """What a source offers to a lake, and the limits within which that is fetched."""

    offer: Offer
    limit: SizeLimit | None
    max_fetch: float  # bytes, for one query
    scratch: Path

    def supplier(
        self, expected: Expected | None = None, allowance: Allowance | None = None
    ) -> "BoxSupplier":
        """Return a supplier for one box, which may share an `allowance` with others."""
        return BoxSupplier(self, expected, allowance)

    def lacking(
        self, reader: BoxReader, product: str, columns: frozenset[str]
    ) -> frozenset[str] | None:
        """Return `lacking_columns`, or None if the source does not have the product either."""
        lacking = lacking_columns(reader, product, columns)
        if lacking is None or product == MEMBERS or reader.peek_product(product):
            return lacking
        return lacking if self.offer.may_have(*product_key(reader, product)) else None

    def cost(self, reader: BoxReader, product: str, columns: frozenset[str]) -> FetchCost:
        """Return the cost of fetching what a box lacks of some columns. Only headers are read."""
        if product == MEMBERS or (lacking := self.lacking(reader, product, columns)) is None:
            return FetchCost()
        key = product_key(reader, product)
        planned = plan_fetch(self.offer, self.offer.latest_log(), key, lacking)
        return cost_of_conversion(*planned) if planned else FetchCost()

    def check_cost(self, cost: FetchCost, subject: str) -> None:
        """Raise `ResourceError` if a query would fetch more than is allowed, or than fits.

        `subject` starts the message, as in "power_spectrum of 27 boxes".
        """
        if cost.bytes > self.max_fetch:
            enough = byte_size(1.3 * cost.bytes).replace(" ", "")
            raise ResourceError(
                f"{subject} would fetch about {byte_size(cost.bytes)} from "
                f"{self.offer.request.source}, but max_fetch is {byte_size(self.max_fetch)}. "
                f'Select fewer boxes, or allow it with open_lake(..., max_fetch="{enough}") or '
                f"--max-fetch {enough}."
            )
        particles = min(cost.particle_bytes, self.limit.max_bytes if self.limit else math.inf)
        in_lake = sum(self.offer.latest_log().freeable.values()) if self.limit else 0
        needed, storage = cost.other_bytes + particles - in_lake, self.offer.storage
        if needed > (free := storage.free_bytes()):
            raise ResourceError(
                f"{subject} would add about {byte_size(needed)} to {storage.location}, which has "
                f"{byte_size(free)} free. Select fewer boxes, or open the lake with a smaller "
                "max_size= (--max-size), so that particles are freed once they have been used."
            )


class BoxSupplier:
    """The `Supplier` of one box and its twin, which fetches in the thread that asks.

    Attributes
    ----------
    fetched
        The cost of all that it has fetched, as that was estimated.
    """

    def __init__(
        self,
        source: LakeSource,
        expected: Expected | None = None,
        allowance: Allowance | None = None,
    ) -> None:
        """Start without any lease, and as the supplier of a box that a user holds."""
        self.source, self.expected, self._allowance = source, expected or {}, allowance
        self.fetched = FetchCost()
        self._leases: dict[tuple[RunKey, int], Lease] = {}
        self._task_thread: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the leases, which the copy takes anew when it reads."""
        return BoxSupplier, (self.source, self.expected, self._allowance)

    def contents(self, run: RunKey) -> RunContents:
        """Return what the lake stores of a run now."""
        return self.source.offer.contents(run)

    def may_have(self, run: RunKey, product: str, snapshot: int) -> bool:
        """Return whether the source has a product of a box, or is presumed to."""
        return self.source.offer.may_have(run, product, snapshot)

    def last_output(self, run: RunKey, product: str) -> int | None:
        """Return the latest output at which the source has a product of a run, or None."""
        return max(self.source.offer.outputs([run], product, certain=True)[0], default=None)

    def lacks(self, reader: BoxReader, product: str, columns: frozenset[str]) -> bool:
        """Return whether `supply` would fetch anything."""
        return self.source.lacking(reader, product, columns) is not None

    def previewing(self) -> PreviewSupplier:
        """Return a supplier that describes the box's particles instead of fetching them."""
        return PreviewSupplier(self, self.source.offer)

    @contextmanager
    def for_task(self) -> Iterator["BoxSupplier"]:
        """Yield a new supplier. Afterwards, end its leases and free what exceeds the size limit."""
        supplier = BoxSupplier(self.source, self.expected, self._allowance)
        supplier._task_thread = threading.get_ident()
        try:
            yield supplier
        finally:
            for lease in supplier._leases.values():
                lease.release()
            if (limit := self.source.limit) and supplier._leases:
                for note in limit.enforce(self.source.offer.latest_log().copy()).notes:
                    warn_user(note)

    def supply(self, reader: BoxReader, product: str, columns: frozenset[str]) -> None:
        """Fetch a product's header and `columns` unless they are stored, and update the reader."""
        if product == MEMBERS or (product == SNAPSHOT and columns):
            self._lease(reader, product, columns)
        elif product == SNAPSHOT:  # Freeing a box deletes its earlier manifests.
            reader.catch_up()
        if lacking_columns(reader, product, columns) is None:
            return
        if product == MEMBERS:
            self._supply_members(reader)
            return
        key = product_key(reader, product)
        with may_block_pool(), fetch_turn(reader.storage, *key):
            reader.catch_up()
            if (lacking := self.source.lacking(reader, product, columns)) is not None:
                self._fetch(key, lacking)
                reader.catch_up()
        # Only the header shows what `source_row` needs of a type without positions.
        rest = self.source.lacking(reader, product, columns) if lacking else None
        if rest and lacking and rest.isdisjoint(lacking):
            self.supply(reader, product, rest)

    def _lease(self, reader: BoxReader, product: str, columns: frozenset[str]) -> None:
        """Keep a box's particles from being freed, unless all that are wanted are there to stay."""
        box = reader.run.key, reader.snapshot
        if box not in self._leases:
            stored = reader.peek_product(SNAPSHOT)
            is_safe = stored and stored.is_kept and not stored.freeable_bytes
            if is_safe and lacking_columns(reader, product, columns) is None:
                return
            lease = Lease(reader.storage, *box, task=self._is_in_task)
            if self._leases.setdefault(box, lease) is not lease:
                lease.release()
        reader.catch_up()

    @property
    def _is_in_task(self) -> bool:
        """Whether this is the thread of a task, which will end its leases by itself."""
        return self._task_thread == threading.get_ident()

    def _supply_members(self, reader: BoxReader) -> None:
        """Fetch what halo membership is made from, and assign it."""
        for product in (SNAPSHOT, SUBFIND):
            reader.supply(product)
            if not reader.peek_product(product):
                return
        for product, columns in membership_columns(reader).items():
            reader.supply(product, columns)
        with may_block_pool(), fetch_turn(reader.storage, *product_key(reader, MEMBERS)):
            assign_members(self.source.offer.latest_log().copy(), reader.run.key, reader.snapshot)
        reader.catch_up()

    def _fetch(self, key: ProductKey, columns: frozenset[str]) -> None:
        """Ingest some columns of a product, once the size limit has room for them."""
        source, (run, product, snapshot) = self.source, key
        log = source.offer.latest_log().copy()
        if not (planned := plan_fetch(source.offer, log, key, columns)):
            return
        cost, label = cost_of_conversion(*planned), product_label(run, snapshot, product)
        self.fetched += cost
        self._check_cost(cost, label)
        room = self._room_for(log, key, cost.particle_bytes if planned[0].columns else 0)
        with fetch_progress(f"Fetching {label}"), room:
            convert_here(planned[0], log, source.scratch)

    def _check_cost(self, cost: FetchCost, label: str) -> None:
        """Raise `ResourceError` if one more fetch takes this box, or its query, beyond a limit."""
        source, allowance = self.source, self._allowance or Allowance()
        boxes, total = allowance.boxes, self.fetched.downloaded(1)
        if allowance.planned_bytes is None:
            total = self.fetched.downloaded(boxes)
            label = label if boxes == 1 else f"{boxes:,} boxes like {label}"
        else:
            so_far = sum(allowance.fetched_bytes) + cost.bytes
            # A query that was allowed is not stopped merely because its estimate was rough.
            if so_far > max(source.max_fetch, 2 * allowance.planned_bytes):
                total = FetchCost(max(so_far, boxes * total.bytes))
                label = f"This query reads more of {label} than of the box that was tried, and"
        source.check_cost(total + cost.stored(), label)
        allowance.fetched_bytes.append(cost.bytes)

    def _room_for(
        self, log: CommitLog, key: ProductKey, size: int
    ) -> AbstractContextManager[object]:
        """Return the context in which the lake may gain so many bytes of particles."""
        if not (self.source.limit and size):
            return nullcontext()
        return self.source.limit.room_for(log, key[0], key[2], size, wait=self._is_in_task)
