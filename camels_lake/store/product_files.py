"""A reader's view of one unit's files, which says why they are gone when they are."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from camels_lake.errors import MissingDataError, OutdatedError
from camels_lake.schema.products import MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import Bytes, Spans, Storage
from camels_lake.store.stored_products import product_label

DROPPED = "dropped"  # an input too, for a function that goes on without the data


class DroppedError(MissingDataError):
    """Data was dropped."""


@dataclass(frozen=True, slots=True)
class ProductFiles:
    """Stands in for the storage. Manifests are read whole, and bulk data in spans."""

    storage: Storage
    run: RunKey
    product: str
    snapshot: int
    version: str
    reads: dict[str, str]  # the dependencies of whoever reads

    @property
    def location(self) -> str:
        return self.storage.location

    @property
    def is_remote(self) -> bool:
        return self.storage.is_remote

    @property
    def readable_folder(self) -> str | None:
        return self.storage.readable_folder

    @property
    def map_requests(self) -> Callable[..., Iterator]:
        return self.storage.map_requests

    def read(self, key: str) -> Bytes | None:
        data = self.storage.read(key)
        if data is None:
            self._check_current()
        return data

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        parts = self.storage.read_spans(key, spans)
        if parts is None:
            self._check_current()
        return parts

    def _check_current(self) -> None:
        unit = CommitLog.open(self.storage).stored_product(self.run, self.product, self.snapshot)
        if unit and unit.version != self.version:
            self.reads[f"{DROPPED}/{self.product}"] = "outdated"  # which is never current
            raise OutdatedError(
                f"{product_label(self.run, self.snapshot, self.product)} was "
                f"{'dropped' if unit.dropped else 'replaced'} after {self.location} was opened, "
                "and its old files are gone. Reopen the lake."
            )


@dataclass(frozen=True, slots=True)
class DroppedProductFiles(ProductFiles):
    """Refuses only when values are read, since a query that the cache answers opens columns too."""

    @property
    def readable_folder(self) -> None:
        """None, so that files which outlast the drop for a while are refused too."""

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        self.reads[f"{DROPPED}/{self.product}"] = str(True)
        suite, volume, name = map(shlex.quote, self.run)
        output = "" if self.snapshot == WHOLE_RUN else f" --snapshot {self.snapshot}"
        products = "snapshot,subfind" if self.product == MEMBERS else self.product
        raise DroppedError(
            f"{product_label(self.run, self.snapshot, self.product)}: its "
            f"{'particles were' if self.product == SNAPSHOT else 'data was'} dropped, and no kept "
            f"result answers this. `camels-lake ingest SOURCE LAKE --suite {suite} --volume "
            f"{volume} --run {name}{output} --products {products}` brings back what was dropped. "
            "cl.kept_results(LAKE) reads what is kept."
        )
