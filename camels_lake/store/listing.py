"""The listing: a plain JSON file for each stored product, which tells other tools its Zarr groups.

It is derived from the commit log, and camels_lake itself never reads data through it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from posixpath import dirname

import msgspec

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.store.manifest import SnapshotManifest, TableManifest, read_any_manifest
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    ProductKey,
    Run,
    StoredProduct,
    data_folder_path,
    product_name,
)

LISTING = "listing"
_FILE = re.compile(
    rf"{LISTING}/([^/]+)/([^/]+)/([^/]+)/({'|'.join(STORED_PRODUCTS)})(?:_(\d{{3,}}))?\.json"
)


class _ProductListing(msgspec.Struct, omit_defaults=True):
    """The contents of one product's file. Paths start at the lake's root."""

    folder: str  # which has its manifest
    all_fields: bool
    groups: dict[str, list[str]]  # by table
    redshift: float | None = None


def listing_key(key: ProductKey) -> str:
    """Return the path in the lake of a product's file in the listing."""
    run, product, number = key
    return "/".join([LISTING, *run, f"{product_name(product, number)}.json"])


def listed_products(storage: Storage) -> Iterator[ProductKey]:
    """Yield the key of each product that has a file in the listing."""
    for file in storage.entries(LISTING):
        if match := _FILE.fullmatch(file.key):
            suite, volume, run, product, number = match.groups()
            yield (suite, volume, run), product, int(number or WHOLE_RUN)


def is_listed(storage: Storage, key: ProductKey, stored: StoredProduct | None) -> bool:
    """Return whether the listing names this version of a product, or omits one that has no data."""
    data = storage.read(listing_key(key))
    if stored is None or stored.dropped:
        return data is None
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(data or b"", type=_ProductListing).folder == _folder(key, stored)
    return False


def list_product(storage: Storage, key: ProductKey, stored: StoredProduct | None) -> None:
    """Write a product's file in the listing, or delete it if the product has no readable data.

    If it cannot be written, as on a full disk, the outdated file is deleted before the error is
    raised.
    """
    path, listing = listing_key(key), None
    if stored and not stored.dropped:
        folder, product = _folder(key, stored), key[1]
        with suppress(DamagedLakeError):
            groups = _groups_of(read_any_manifest(storage, folder, product))
            redshift = stored.redshift if product in PER_OUTPUT_PRODUCTS and stored.a else None
            listing = _ProductListing(folder, stored.complete, groups, redshift)
    if listing is None:
        storage.remove([path])
        return
    try:
        storage.replace(path, msgspec.json.format(msgspec.json.encode(listing)) + b"\n")
    except StorageError:
        storage.remove([path])
        raise


def _folder(key: ProductKey, stored: StoredProduct) -> str:
    """Return the path of the data folder of one version of a product."""
    run, product, number = key
    return data_folder_path(Run(*run, "", {}), number, stored.folder_id, product)


def _groups_of(manifest: SnapshotManifest | TableManifest) -> dict[str, list[str]]:
    """Return the paths of the Zarr groups that hold the stored arrays of each table."""
    if isinstance(manifest, SnapshotManifest):
        paths = {n: [a.path for a in t.stored_arrays.values()] for n, t in manifest.tables.items()}
    else:
        paths = {n: [g.path for g in t.dtype_groups.values()] for n, t in manifest.tables.items()}
    return {name: sorted(set(map(dirname, arrays))) for name, arrays in paths.items()}
