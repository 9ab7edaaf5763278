"""Fetch a remote HDF5 file's metadata in few requests, and find where some datasets are stored.

HDF5 follows one pointer at a time, and each would cost a request. So the file is opened on the
bytes at hand, and every independent step is tried, such as listing a group or opening a dataset.
The bytes that all of them lack are fetched together, and the steps that failed are tried again.

A survey only fetches. The product's reader then reads the file as usual, and reports any fault.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import h5py

from camels_lake.errors import LakeError
from camels_lake.sources.formats.hdf5 import (
    HDF5_ERRORS,
    DatasetChoice,
    HDF5Dataset,
    HDF5File,
    is_group,
    open_without_locking,
    read_attributes,
)
from camels_lake.sources.web.file_parts import FileParts, PartsStream
from camels_lake.sources.web.hdf5_layouts import Extent, Layout, Layouts, Prediction
from camels_lake.sources.web.spans import Span, merge, subtract, total

START_BYTES = 32 << 10  # The first request brings so many, which usually include the header.
_MOST_ROUNDS = 200
# What follows missing metadata is often needed next. So this share of the file comes with it,
# within these bounds.
_READ_AHEAD_SHARE = 1 / 5000
_LEAST_AHEAD, _LEAST_AHEAD_WITHOUT_LAYOUT, _MOST_AHEAD = 512, 2560, 16 << 10
_READ_BEHIND = 512
_MOST_EARLY_BYTES = 8 << 20  # of values that may come along with the metadata
# The sizes of the parts of a version 1 B-tree, with HDF5's default settings.
_NODE_HEADER, _ADDRESS, _CHUNKS_PER_NODE, _GROUP_NODE, _NAME_LIST = 24, 8, 64, 544, 328


class _MissingBytesError(Exception):
    """HDF5 has asked for bytes that have not been fetched."""


class _SurveyStream(PartsStream):
    """A stream that fetches nothing, but lists what was read and what was missing."""

    def __init__(self, parts: FileParts) -> None:
        super().__init__(parts, self._refuse)
        self.reads: set[Span] = set()
        self.misses: list[Span] = []
        self.children: set[Span] = set()  # of the B-tree nodes that were read

    def _refuse(self, span: Span) -> None:
        """List a span as missing, and fail the read."""
        self.misses.append(span)
        raise _MissingBytesError

    def read_at(self, view: memoryview, start: int) -> int:
        """Read as usual, and list the span."""
        size = super().read_at(view, start)
        self.reads.add((start, start + size))
        if view[:4] == b"TREE":
            self.children.update(_children(bytes(view)))
        return size


def _children(node: bytes) -> list[Span]:
    """Return the spans of metadata to which a version 1 B-tree node probably points.

    HDF5 would ask for them one at a time, and they are spread among the values.
    """
    if len(node) < _GROUP_NODE:
        return []
    lists_names, is_leaf, count = node[4] == 0, node[5] == 0, int.from_bytes(node[6:8], "little")
    if is_leaf and not lists_names:
        return []
    key_bytes = len(node) - _NODE_HEADER - _CHUNKS_PER_NODE * _ADDRESS
    key = _ADDRESS if lists_names else key_bytes // (_CHUNKS_PER_NODE + 1)
    places = range(_NODE_HEADER + key, len(node) - _ADDRESS, key + _ADDRESS)[:count]
    addresses = (int.from_bytes(node[place : place + _ADDRESS], "little") for place in places)
    return [(address, address + (_NAME_LIST if is_leaf else len(node))) for address in addresses]


def _name_lists(parts: FileParts) -> list[Span]:
    """Return the spans of the groups' lists of names, as far as the start of a file gives them."""
    return [
        child
        for _, data in parts.blocks([(0, START_BYTES)])
        for match in re.finditer(b"TREE\0\0", data)
        for child in _children(data[match.start() : match.start() + _GROUP_NODE])
        if child[1] <= parts.size
    ]


def _hard_links(file: HDF5File, group: str) -> dict[str, int]:
    """Return the address of each object in a group, by its full name, without opening any."""
    addresses = {}

    def record(name: bytes, info: h5py.h5l.LinkInfo) -> None:
        """Store a link in `addresses`, unless it might lead out of the file."""
        if info.type == h5py.h5l.TYPE_HARD:
            addresses[f"{group}/{name.decode()}".lstrip("/")] = info.u

    file.id.links.iterate(record, info=True, obj_name=f"/{group}".encode())
    return addresses


class Survey:
    """The search of one file for the datasets of a `DatasetChoice`.

    `fetch` adds spans of the file to `parts`, which must already have its first `START_BYTES`.
    With `attributes`, those of the groups and of the chosen datasets are fetched too.
    """

    def __init__(
        self,
        parts: FileParts,
        choice: DatasetChoice,
        layouts: Layouts,
        fetch: Callable[[list[Span]], None],
        *,
        attributes: bool,
    ) -> None:
        self._parts, self._choice, self._layouts, self._fetch = parts, choice, layouts, fetch
        self._wants_attributes = attributes
        self._stream = _SurveyStream(parts)
        self._name_lists = _name_lists(parts)
        self._results: dict[Hashable, Any] = {}  # of the steps that have succeeded
        self._rows: dict[str, int] | None = None
        self._totals: dict[str, int] = {}
        self._prediction: Prediction | None = None
        self._layout: Layout | None = None  # this file's own, or the one that predicts it
        self._chosen: dict[str, bool] = {}  # by the prediction, until all names are known
        self._addresses: dict[str, int] = {}  # of the objects' headers
        self._attribute_reads: set[Span] = set()
        self._located: dict[str, list[Span]] = {}
        self._is_chunked = self._is_complete = self._has_failed = False

    @property
    def metadata(self) -> list[Span]:
        """The spans that HDF5 has read."""
        return merge(self._stream.reads | self._attribute_reads)

    @property
    def values(self) -> list[Span]:
        """The spans of the chosen values, or the whole file if they could not be located."""
        return self._located_values() if self._is_complete else [(0, self._parts.size)]

    def product_bytes(self) -> int | None:
        """Estimate the stored bytes of the chosen values in all pieces, or None if unknown."""
        if (layout := self._layout) is None or self._has_failed:
            return None
        names = (name for name, is_read in self._chosen.items() if is_read)
        return sum(layout.scaled_size(n, self._totals) for n in names if n in layout.extents)

    def run(self, *, values: bool = False, only_estimate: bool = False) -> None:
        """Fetch the metadata or, with `only_estimate`, only what `product_bytes` needs.

        With `values`, small ones come in the same requests if their place is known or predicted.
        """
        for _ in range(_MOST_ROUNDS):
            self._try_steps()
            if self._is_complete or self._has_failed or (only_estimate and self._prediction):
                return
            spans = self._missing_metadata()
            if self._prediction:
                # A mere look is made at one piece only, so it can afford wide margins at once.
                prediction = self._prediction if values else replace(self._prediction, is_wide=True)
                spans += prediction.metadata(self._wants_attributes)
            self._fetch(spans + (self._early_values() if values else []))
            if self._prediction:  # If there is another round, it was wrong.
                self._prediction = replace(self._prediction, is_wide=True)

    def _missing_metadata(self) -> list[Span]:
        """Return the spans that HDF5 lacked or will ask for next, with the bytes around them."""
        size, needed = self._parts.size, [*self._stream.misses, *self._stream.children]
        least = _LEAST_AHEAD if self._prediction else _LEAST_AHEAD_WITHOUT_LAYOUT
        ahead = min(max(int(_READ_AHEAD_SHARE * size), least), _MOST_AHEAD)
        # Attributes that overflow a dataset's header lie just before the next, or end the file.
        behind = _READ_BEHIND if ahead > _LEAST_AHEAD else 0
        missing = (span for span in [*needed, *self._name_lists] if self._parts.missing([span]))
        spans = [(start - behind, max(stop, start + ahead)) for start, stop in missing]
        return [*spans, (size - behind, size)]

    def _located_values(self) -> list[Span]:
        """Return the spans of the chosen values that have been located so far."""
        names = (name for name, is_read in self._chosen.items() if is_read)
        return merge(span for name in names for span in self._located.get(name, []))

    def _early_values(self) -> list[Span]:
        """Return the located and the predicted spans of the chosen values, unless they are many."""
        spans = self._located_values()
        if self._prediction:
            unknown = self._prediction.layout.extents.keys() - self._located.keys()
            names = [name for name in unknown if self._chosen.get(name)]
            spans += self._prediction.values(names, self._addresses)
        return spans if total(spans) <= _MOST_EARLY_BYTES else []

    def _try_steps(self) -> None:
        """Open the file and take every step whose bytes are here. The stream lists the others'."""
        self._stream.misses.clear()
        try:
            with open_without_locking(self._stream) as file:  # type: ignore[arg-type]
                # The offsets that HDF5 reports are unreliable after a user block.
                self._has_failed = file.has_user_block
                self._read_header(file)
                self._read_datasets(file)
        except (_MissingBytesError, LakeError, *HDF5_ERRORS):
            self._has_failed = self._has_failed or not self._stream.misses
        self._is_complete = not (self._has_failed or self._stream.misses)

    def _step(self, key: Hashable, action: Callable[[], Any]) -> Any:
        """Return the remembered result of an action, or None while it lacks some bytes."""
        if key not in self._results:
            before = len(self._stream.misses)
            try:
                result = action()
            except Exception:  # h5py does not always pass on the stream's own exception
                if len(self._stream.misses) == before:
                    raise
            if len(self._stream.misses) > before:
                return None
            self._results[key] = result
        return self._results[key]

    def _read_header(self, file: HDF5File) -> None:
        """Read the numbers of rows if possible, and then look for a layout that fits them."""
        path = self._parts.path
        counts = self._step("rows", partial(self._choice.count_rows, path, file))
        if counts is None or self._rows is not None:
            return
        self._rows = {group: rows for group, (rows, _) in counts.items() if rows}
        self._totals = {group: in_all_pieces for group, (_, in_all_pieces) in counts.items()}
        self._prediction = self._layouts.predict(self._parts.size, self._rows)
        if self._prediction:
            self._layout = self._prediction.layout
            choose = partial(self._choice.choose, path, file, list(self._layout.extents))
            self._chosen = self._step("predicted choice", choose) or {}

    def _walk(self, file: HDF5File, group: str, seen: set[int]) -> Iterator[str]:
        """Yield the datasets below a group that can be reached so far, each address only once."""
        self._read_attributes(file, f"/{group}")
        links = self._step(("links", group), partial(_hard_links, file, group)) or {}
        self._addresses |= links
        for name, address in links.items():
            has_members = self._step(("kind", name), partial(is_group, file, name))
            if has_members is False:
                yield name
            elif has_members and address not in seen:
                seen.add(address)
                yield from self._walk(file, name, seen)

    def _read_datasets(self, file: HDF5File) -> None:
        """List and locate datasets as far as possible. Remember the layout once it is complete."""
        names = list(self._walk(file, "", set()))
        if not self._stream.misses:
            choose = partial(self._choice.choose, self._parts.path, file, names)
            self._chosen = self._step("choice", choose) or {}
        is_new = self._rows is not None and not self._is_layout_known
        # All datasets of a new kind of file are located, since the next prediction needs them.
        for name in names:
            if name in self._chosen or is_new:
                self._step(("spans", name), partial(self._record_spans, file, name))
            if name in self._chosen:
                self._read_attributes(file, name)
        if is_new and not self._stream.misses:
            self._layout = self._own_layout()
            self._layouts.add(self._layout)

    @property
    def _is_layout_known(self) -> bool:
        """Whether this file's layout adds nothing, or too little to pay for chunks' indexes."""
        if (prediction := self._prediction) is None:
            return False
        return prediction.layout.is_chunked or not (prediction.size_error or self._wants_attributes)

    def _own_layout(self) -> Layout:
        """Return the layout of this file, all of whose datasets must have been located."""
        assert self._rows is not None
        metadata = merge(self._stream.reads)
        attributes = subtract(merge(self._attribute_reads), metadata)
        if self._prediction and not self._wants_attributes:
            attributes = self._prediction.moved(self._prediction.layout.attributes)
        located = self._located.items()
        extents = {name: Extent(spans[0][0], total(spans)) for name, spans in located if spans}
        return Layout(self._parts.size, self._rows, extents, self._is_chunked, metadata, attributes)

    def _read_attributes(self, file: HDF5File, name: str) -> None:
        """Read the attributes of a group or a dataset if they are wanted, and list those reads."""
        if self._wants_attributes:
            reads, self._stream.reads = self._stream.reads, self._attribute_reads
            try:
                self._step(("attributes", name), lambda: read_attributes(file[name]))
            finally:
                self._stream.reads = reads

    def _record_spans(self, file: HDF5File, name: str) -> None:
        """Record where a dataset's values are stored, and whether it is chunked."""
        dataset, spans = HDF5Dataset(file, name), []
        if dataset.chunks:
            self._is_chunked = True
            dataset.id.chunk_iter(lambda c: spans.append((c.byte_offset, c.byte_offset + c.size)))
        elif (start := dataset.id.get_offset()) is not None:
            spans.append((start, start + dataset.id.get_storage_size()))
        self._located[name] = merge(spans)
