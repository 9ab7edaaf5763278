"""Restoring the damaged files of a tagged product from a later version with the same values.

A repair converts a product into a new data folder, while its tags still name the old one.
Converting the same source gives the same bytes, so the new files can stand in for a backup.
"""

from msgspec.structs import replace

from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.manifest import SnapshotManifest, TableManifest, read_any_manifest
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import StoredProduct
from camels_lake.store.tagged_files import folder_of
from camels_lake.upkeep.verify import find_damage


def restore_tagged_files(log: CommitLog, key: ProductKey, tagged: StoredProduct) -> None:
    """Rewrite those files of a `tagged` version of which the present one has intact copies.

    Raises `DamagedLakeError` if either manifest is unreadable.
    """
    storage, present = log.storage, log.stored_product(*key)
    if present is None or present.dropped or tagged.dropped:
        return
    old, new = (
        read_any_manifest(storage, folder_of(log, key, v), key[1]) for v in (tagged, present)
    )
    if any(find_damage(storage, new)):
        return
    copies = {contents: path for path, contents in _contents_of_files(new).items()}
    for path, contents in _contents_of_files(old).items():
        data = storage.read(copies[contents]) if contents in copies else None
        if data is not None and storage.read(path) != data:
            storage.replace(path, data, durable=True)


def _contents_of_files(manifest: SnapshotManifest | TableManifest) -> dict[str, str]:
    """Return, by path, a hash of each of a manifest's files. Equal ones are interchangeable."""
    hashes = dict(manifest.zarr_metadata)
    if isinstance(manifest, SnapshotManifest):
        for column in manifest.arrays:
            for shard in range(len(column.shard_sizes)):
                hashes[column.shard_key(shard)] = fingerprint([replace(column, path=""), shard])
        return hashes
    for table in manifest.tables.values():
        for name, group in table.dtype_groups.items():
            fields = [field for field in table.fields.values() if field.group == name]
            layout = table.rows, table.chunk_rows, replace(group, path=""), fields
            for shard in range(len(group.shard_sizes)):
                hashes[group.shard_key(shard)] = fingerprint([layout, shard])
    return hashes
