"""The files that a lake's tags need, which nothing may delete."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from posixpath import basename

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT
from camels_lake.store.log import CommitLog, Tag
from camels_lake.store.manifest import manifest_key, read_any_manifest
from camels_lake.store.records import read_record
from camels_lake.store.states import products_not_in, tagged_states
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    ProductKey,
    RunKey,
    StoredProduct,
    data_folder_of,
    data_folder_path,
    folder_id_of,
    products_from_rows,
)

# The data folders that each manifest uses, by the lake's location and the manifest's folder. A
# size limit asks again for every box that it frees, and a manifest never changes.
_used_folders: dict[str, dict[str, frozenset[str]]] = defaultdict(dict)


class _KeptRecord(msgspec.Struct):
    """Where one kept result lies."""

    path: str


class _KeptRecords(msgspec.Struct):
    """The part of a list of kept results that says where they lie."""

    results: list[_KeptRecord]


def folders_used(storage: Storage, product: str, prefix: str) -> frozenset[str] | None:
    """Return the data folders that the manifest in `prefix` uses, or None if it is unreadable."""
    try:
        if product != KEPT_RESULTS:
            paths = list(read_any_manifest(storage, prefix, product).shard_sizes)
        elif kept := read_record(storage, manifest_key(prefix, product), _KeptRecords):
            paths = [record.path for record in kept.results]
        else:
            return None
    except DamagedLakeError:
        return None
    return frozenset({prefix, *map(data_folder_of, paths)})


def folder_of(state: CommitLog, key: ProductKey, stored: StoredProduct) -> str:
    """Return the path of the data folder of one version of a product."""
    run, product, number = key
    return data_folder_path(state.runs[run], number, stored.folder_id, product)


@dataclass
class TaggedFiles:
    """The data folders of which one tag needs every file, and those where it needs the manifest."""

    whole: set[str] = field(default_factory=set)
    manifests: set[str] = field(default_factory=set)

    def needs(self, key: str) -> bool:
        """Return whether the tag needs the file with this path."""
        prefix = data_folder_of(key)
        is_manifest = key.startswith(f"{prefix}/manifest.")
        return prefix in self.whole or (is_manifest and prefix in self.manifests)


def tagged_files(log: CommitLog, prefixes: Collection[str]) -> dict[Tag, TaggedFiles]:
    """Return what each tag needs of the data folders at `prefixes`, which are about to be deleted.

    The caller spares what the lake's current products use. So manifests are read only of the tagged
    products that are no longer current, or that lie in those folders.
    """
    return {tag: _files_of(state, log, prefixes) for tag, state in tagged_states(log).items()}


def _files_of(state: CommitLog, log: CommitLog, prefixes: Collection[str]) -> TaggedFiles:
    """Return what an earlier `state` of `log` needs of the data folders at `prefixes`."""
    files, known = TaggedFiles(), _used_folders[log.storage.location]
    names = {_name_of(prefix) for prefix in prefixes}
    for product in state.product_rows:
        if not any(name == product or name.rpartition("_")[0] == product for name in names):
            continue
        with_data = set()
        for key, stored in (
            *_products_with_ids(state, product, prefixes),
            *products_not_in(state, log, product),
        ):
            if not stored.dropped:
                with_data.add(folder_of(state, key, stored))
            elif product != KEPT_RESULTS:  # its fingerprints keep the results valid
                files.manifests.add(folder_of(state, key, stored))
        unread = list(with_data - known.keys())
        read = functools.partial(folders_used, log.storage, product)
        for prefix, used in zip(unread, log.storage.map_requests(read, unread), strict=True):
            if used:
                known[prefix] = used
            else:  # Spare all that it might name, so that restoring it from a backup is enough.
                files.whole.update(p for p in prefixes if _name_of(p) == _name_of(prefix))
        files.whole.update(*(known.get(prefix, ()) for prefix in with_data))
    return files


def _name_of(prefix: str) -> str:
    """Return the name of a data folder without its ID, such as "snapshot_090"."""
    return basename(prefix).rpartition("-")[0]


def _products_with_ids(
    state: CommitLog, product: str, prefixes: Collection[str]
) -> Iterator[tuple[ProductKey, StoredProduct]]:
    """Yield the products of one kind whose data folders have the ID of one of `prefixes`."""
    ids = {folder_id_of(prefix).encode() for prefix in prefixes}
    for run, rows in state.product_rows[product].items():
        if not ids.isdisjoint(own := rows["folder_id"].tolist()):
            for stored in products_from_rows(rows[np.array([each in ids for each in own])]):
                yield (run, product, stored.snapshot), stored


def tagged_freeable(log: CommitLog) -> dict[tuple[RunKey, int], list[str]]:
    """Return the names of the tags that hold each box whose present version a size limit counts."""
    names = defaultdict(list)
    for tag, state in tagged_states(log).items():
        for run, number in log.freeable.keys() & state.freeable.keys():
            then, now = (each.stored_product(run, SNAPSHOT, number) for each in (state, log))
            if then and now and then.version == now.version:
                names[run, number].append(tag.name)
    return names
