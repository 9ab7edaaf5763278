"""The `content_id` of a stored product, which changes whenever its values do.

A result's provenance is made from these IDs, so it can be checked from the commit log alone.
"""

import msgspec

from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.store.manifest import SnapshotManifest, TableManifest
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import StoredProduct

Manifest = SnapshotManifest | TableManifest

_DIGITS = 12


def with_content_id(
    stored: StoredProduct, conversion: Conversion, old: Manifest | None, new: Manifest
) -> StoredProduct:
    """Return the record of a converted product with its ID, given the old and new manifests.

    The previous ID stays if fields were added from the same files, or if other files gave the very
    same product. A new ID is a hash of the contents, so that two lakes agree on it. But if some
    fields were left out, which may differ between two lakes, it is random.
    """
    previous, columns = conversion.previous, _column_fingerprints(new)
    if previous and old:
        before = _column_fingerprints(old)
        if previous.signature == stored.signature:
            is_same = all(before[name] == columns[name] for name in before.keys() & columns.keys())
            is_same &= conversion.can_extend or _description(old) == _description(new)
        else:
            is_same = stored.complete and (before, _description(old)) == (
                columns,
                _description(new),
            )
        if is_same:
            return msgspec.structs.replace(stored, content_id=previous.content)
    content = fingerprint([_description(new), columns]) if stored.complete else stored.folder_id
    return msgspec.structs.replace(stored, content_id=content[:_DIGITS])


def _column_fingerprints(manifest: Manifest) -> dict[str, str]:
    """Return the fingerprint of each column that a manifest describes, even if it was freed."""
    if isinstance(manifest, SnapshotManifest):
        return {
            f"{table_name}/{name}": fingerprint([column.fingerprint, table.attributes.get(name)])
            for table_name, table in manifest.tables.items()
            for name, column in table.columns.items()
        }
    return {
        f"{table_name}/{name}": field.fingerprint
        for table_name, table in manifest.tables.items()
        for name, field in table.fields.items()
    }


def _description(manifest: Manifest) -> str:
    """Return a fingerprint of what a manifest says besides its columns, such as the header."""
    rows = {name: table.rows for name, table in manifest.tables.items()}
    outputs = [] if isinstance(manifest, SnapshotManifest) else sorted(manifest.outputs.items())
    return fingerprint([manifest.header, manifest.attributes, rows, outputs])
