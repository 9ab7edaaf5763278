"""Access to one stored product's files, with errors that explain why the files are gone."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from camels_lake.errors import MissingDataError, OutdatedError
from camels_lake.schema.products import MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import Bytes, Spans, Storage
from camels_lake.store.stored_products import product_label

# Also the name of a recorded input, for a function that catches the error and carries on.
DROPPED = "dropped"


class DroppedError(MissingDataError):
    """A query needs data that was dropped from the lake."""


@dataclass(frozen=True, slots=True)
class ProductFiles:
    """A read-only storage for one version of a stored product.

    If a file is missing because the product was replaced or dropped after the lake was opened,
    reading it raises `OutdatedError`. Manifests are read whole, and bulk data in spans.
    """

    storage: Storage
    run: RunKey
    product: str
    snapshot: int
    version: str
    reads: dict[str, str]  # the reader's recorded dependencies, to which failed reads are added
    fixed_at: int | None = None  # the commit number, if the lake was opened at a fixed state

    @property
    def location(self) -> str:
        """The lake's path or URL."""
        return self.storage.location

    @property
    def is_remote(self) -> bool:
        """Whether the lake is read over a network."""
        return self.storage.is_remote

    @property
    def readable_folder(self) -> str | None:
        """The local folder in which compiled code may open the files, or None."""
        return self.storage.readable_folder

    @property
    def map_requests(self) -> Callable[..., Iterator]:
        """The storage's function for making many small reads, concurrently if it is remote."""
        return self.storage.map_requests

    def read(self, key: str) -> Bytes | None:
        """Return a whole file, or None if it is absent although the product is current.

        Raises `OutdatedError` if it is absent and the product has been replaced or dropped.
        """
        data = self.storage.read(key)
        if data is None:
            self._check_current()
        return data

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """Return spans of a file, or None if it is absent although the product is current.

        Raises `OutdatedError` if it is absent and the product has been replaced or dropped.
        """
        parts = self.storage.read_spans(key, spans)
        if parts is None:
            self._check_current()
        return parts

    def _check_current(self) -> None:
        """Reread the commit log, and raise `OutdatedError` if the product has another version.

        The failure is first recorded in `reads`, so that no result made despite it is reused. The
        files of a tagged state are never deleted, so there the caller reports damage instead.
        """
        log = CommitLog.open(self.storage)
        stored = log.stored_product(self.run, self.product, self.snapshot)
        is_tagged = any(tag.commit == self.fixed_at for tag in log.tags.values())
        if stored and stored.version != self.version and not is_tagged:
            # No input ever has this fingerprint, so a result made despite the error is not reused.
            self.reads[f"{DROPPED}/{self.product}"] = "outdated"
            when, advice = f"{self.location} was opened", "Reopen the lake."
            if self.fixed_at is not None:
                when = f"commit {self.fixed_at} of {self.location}"
                advice = "Only a tag keeps them. Open a tag or a later commit."
            raise OutdatedError(
                f"{product_label(self.run, self.snapshot, self.product)} was "
                f"{'dropped' if stored.dropped else 'replaced'} after {when}, "
                f"and its old files are gone. {advice}"
            )


@dataclass(frozen=True, slots=True)
class DroppedProductFiles(ProductFiles):
    """The files of a dropped product: its manifest can be read, and its values raise an error.

    The error waits until values are read, since a query that the cache answers opens columns too.
    """

    @property
    def readable_folder(self) -> None:
        """Always None, so that compiled code cannot read files that have yet to be deleted."""

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """Record that dropped data was needed, and raise `DroppedError` with how to restore it."""
        self.reads[f"{DROPPED}/{self.product}"] = str(True)
        suite, volume, name = map(shlex.quote, self.run)
        output = "" if self.snapshot == WHOLE_RUN else f" --snapshot {self.snapshot}"
        products = "snapshot,subfind" if self.product == MEMBERS else self.product
        fixed = ""
        if self.fixed_at is not None:
            fixed = f" The state at commit {self.fixed_at} never changes, so then leave out at=."
        raise DroppedError(
            f"{product_label(self.run, self.snapshot, self.product)}: its "
            f"{'particles were' if self.product == SNAPSHOT else 'data was'} dropped, and no kept "
            f"result answers this. `camels-lake ingest SOURCE LAKE --suite {suite} --volume "
            f"{volume} --run {name}{output} --products {products}` brings back what was dropped."
            f"{fixed} cl.kept_results(LAKE) reads what is kept."
        )
