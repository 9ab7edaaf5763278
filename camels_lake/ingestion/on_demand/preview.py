"""Previews: snapshots that are described from their first files, and have no particles to read.

On a preview, a statistic can make its template and open its fields, so a sweep can be built and
estimated before anything is downloaded. Reading its particles raises `DroppedError`.
"""

import math
from contextlib import AbstractContextManager, nullcontext

import msgspec
import numpy as np

from camels_lake.box.particles.cell_grid import new_grid_shape
from camels_lake.box.reader import BoxReader
from camels_lake.box.supply import Expected, Supplier
from camels_lake.ingestion.on_demand.headers import dated_files
from camels_lake.ingestion.on_demand.lacking import has_members
from camels_lake.ingestion.on_demand.offer import Offer
from camels_lake.schema.column_choice import ALL_COLUMNS
from camels_lake.schema.fields import PARTICLE_TYPES, WIND_MARKER
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.sources.products.snapshot import (
    SourceSnapshot,
    SourceTable,
    can_sample,
    read_snapshot,
)
from camels_lake.store.arrays.columns import CHUNK_ROWS, ShardedColumn
from camels_lake.store.arrays.shards import Compressor
from camels_lake.store.freed_columns import unreadable_columns
from camels_lake.store.log import RunKey
from camels_lake.store.manifest import (
    BLOCK_ROWS,
    SOURCE_ROW,
    CellIndex,
    ParticleTable,
    SnapshotManifest,
)
from camels_lake.store.product_files import DroppedError
from camels_lake.store.stored_products import RunContents, StoredProduct, products_to_rows

_NO_COMPRESSOR = Compressor("", 0, "", 0, 0)


class PreviewSupplier:
    """The `Supplier` of one box that previews its snapshot, and leaves the rest to a real one."""

    def __init__(self, real: Supplier, offer: Offer) -> None:
        self._real, self._offer = real, offer
        self._previews: dict[RunKey, tuple[StoredProduct, SnapshotManifest]] = {}

    @property
    def expected(self) -> Expected:
        """Nothing, since a preview is never computed."""
        return {}

    def may_have(self, run: RunKey, product: str, snapshot: int) -> bool:
        """Return whether the source has a product of a box, or is presumed to."""
        return self._real.may_have(run, product, snapshot)

    def last_output(self, run: RunKey, product: str) -> int | None:
        """Return the latest output at which the source has a product of a run, or None."""
        return self._real.last_output(run, product)

    def lacks(self, reader: BoxReader, product: str, columns: frozenset[str]) -> bool:
        """Return whether `supply` would fetch anything, which it never does of particles."""
        return product not in (SNAPSHOT, MEMBERS) and self._real.lacks(reader, product, columns)

    def previewing(self) -> "PreviewSupplier":
        """Return this supplier."""
        return self

    def for_task(self) -> AbstractContextManager["PreviewSupplier"]:
        """Return a context with this supplier, which has no particles to release."""
        return nullcontext(self)

    def contents(self, run: RunKey) -> RunContents:
        """Return what the lake stores of a run, with the preview in place of its snapshots."""
        contents = self._real.contents(run)
        if run not in self._previews:
            return contents
        stored, manifest = self._previews[run]
        cosmology = contents.run.cosmology or manifest.header.cosmology
        rows = contents.rows | {SNAPSHOT: products_to_rows([stored])}
        return RunContents(msgspec.structs.replace(contents.run, cosmology=cosmology), rows)

    def supply(self, reader: BoxReader, product: str, columns: frozenset[str]) -> None:
        """Describe some columns of the box's snapshot to the reader, or fetch another product."""
        run = reader.run.key
        stored = BoxReader(reader.storage, self._real.contents(run), reader.snapshot, {})
        if product == MEMBERS:
            if not has_members(stored):  # Their manifest would do, even if they were freed.
                raise DroppedError(f"The members of the halos of {reader.label} have no preview.")
        elif product != SNAPSHOT:
            self._real.supply(stored.with_supplier(self._real), product, columns)
        elif manifest := self._describing(stored, columns):
            self._previews[run] = _record_of(manifest, stored), manifest
        preview = self._previews.get(run)
        reader.update(self.contents(run), preview[1] if preview else None)

    def _describing(self, reader: BoxReader, columns: frozenset[str]) -> SnapshotManifest | None:
        """Return a manifest that describes some columns: the lake's own if it does.

        The result is None if the source lacks the snapshot, or if the present preview will do.
        """
        earlier = self._previews.get(reader.run.key)
        if earlier and not earlier[1].sources:
            return None
        if stored := reader.peek_product(SNAPSHOT):
            manifest = reader.manifest
            if unreadable_columns(stored, manifest, columns) <= manifest.known_columns:
                return manifest
        return sampled_manifest(self._offer, reader.run.key, reader.snapshot)


def _record_of(manifest: SnapshotManifest, reader: BoxReader) -> StoredProduct:
    """Return the record of a preview, which is that of a dropped snapshot."""
    if stored := reader.peek_product(SNAPSHOT):
        return msgspec.structs.replace(stored, dropped=True)
    header = manifest.header
    masses = tuple(rows * mass for rows, mass in zip(header.rows, header.mass_table, strict=True))
    times = header.frame.a, header.size
    return StoredProduct(
        reader.snapshot, "", "", True, *times, 0, 0, header.rows, masses, dropped=True
    )


def sampled_manifest(offer: Offer, run: RunKey, snapshot: int) -> SnapshotManifest | None:
    """Return a manifest of all of a source's columns, or None if it lacks the snapshot.

    The lake remembers it. Each column has one shard, of about the size that it has in the source.
    """

    def sample() -> SnapshotManifest | None:
        """Read the description from the first of the source's files."""
        if not (found := dated_files(offer, (run, SNAPSHOT, snapshot))):
            return None
        if found[0].is_downloaded and not can_sample(found[0], ALL_COLUMNS):
            raise DroppedError(
                f"{found[0].paths[0]} has no preview, as its server sends no ranges."
            )
        return _manifest_of(read_snapshot(found[0], sample=True, attributes=True))

    name = f"previews/{'-'.join(run)}-{snapshot}"
    return offer.remembered.get(name, SnapshotManifest | None, sample)  # type: ignore[arg-type]


def _manifest_of(sample: SourceSnapshot) -> SnapshotManifest:
    """Return the manifest that a whole snapshot would have, were its particles spread evenly."""
    with_positions = [name for name, t in sample.tables.items() if "Coordinates" in t.fields]
    shape = new_grid_shape(sample.header, with_positions)
    rows = dict(zip(PARTICLE_TYPES, sample.header.rows, strict=True))
    tables = {name: _table_of(table, rows[name], shape) for name, table in sample.tables.items()}
    return SnapshotManifest(sample.header, sample.attributes, tables, [], {})


def _table_of(sample: SourceTable, rows: int, shape: tuple[int, int, int]) -> ParticleTable:
    """Return the description of one particle type, scaled up from a sample to all its `rows`."""

    def described(dtype: np.dtype, array_shape: tuple[int, ...], size: int) -> ShardedColumn:
        """Return the description of an array that has no files."""
        return ShardedColumn("", dtype.str, array_shape, CHUNK_ROWS, 1, _NO_COMPRESSOR, [size], "")

    columns = {
        name: described(c.dtype, (rows, *c.row_shape), c.stored_bytes * rows // c.rows)
        for name, c in sample.columns.items()
    }
    columns[SOURCE_ROW] = described(np.dtype(np.uint32), (rows,), rows)
    cells = None
    if "Coordinates" in columns:
        offsets = described(np.dtype(np.uint32), (math.prod(shape) + 1,), 0)
        cells = CellIndex(shape, offsets, np.linspace(0, rows, shape[0] + 1).astype(int).tolist())
    attributes = {name: column.attributes for name, column in sample.columns.items()}
    wind_rows = [0] * math.ceil(rows / BLOCK_ROWS) if WIND_MARKER in columns else []
    return ParticleTable(rows, sample.fields, columns, attributes, cells, wind_rows)
