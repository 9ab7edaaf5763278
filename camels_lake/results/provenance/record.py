"""`Provenance`: what a result was computed from, as the JSON in its attribute `provenance`.

Saved results contain these names, so fields may be added but never renamed.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version as installed_version
from typing import Any

import msgspec

from camels_lake.store.records import fingerprint

ATTRIBUTE = "provenance"

_MARKER = re.compile(rf"{ATTRIBUTE}_[0-9a-f]{{12}}")
_NUMBERED_NAME = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})", re.DOTALL)
_MOST_IN_RANGE = 1 << 20  # so that an edited file cannot ask for billions of names


class Inputs(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The boxes of one suite and volume that a query read, and the state that they were in."""

    lake: str  # the name of its folder, or its URL
    lake_id: str
    commit: int  # the number of the last one, or -1 if the lake was empty
    suite: str  # the hydro suite, even with `nbody`
    volume: str
    runs: list[str]  # as `packed_names` gives them
    snapshots: str  # as `packed_numbers` gives them; empty for a query of whole runs
    nbody: bool = False  # whether the runs' N-body twins were read instead of the runs
    stored_abundances: bool = False  # whether the lake was opened with abundances="stored"
    needs: tuple[str, ...] = ()  # the products that made a box count, and that chose its twin
    products: tuple[str, ...] = ()  # those that the query may have read
    twin_products: tuple[str, ...] = ()  # and those that it may have read through `Box.nbody`
    on_demand: bool = False  # whether the lake had a source, from which boxes may have come later
    fingerprint: str = ""  # of the products' contents
    parameters: str = ""  # a fingerprint of the runs' parameters
    tree_catalogs: str = ""  # a fingerprint of the catalogs, at all outputs, that trees link


class Provenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A statistic with its options, and the lakes' data or other results that it was given."""

    package: str
    version: str
    statistic: str
    statistic_version: str = ""
    built_in: bool = False  # whether it is one of `cl.stats`
    options: dict[str, Any]
    options_hash: str  # also of what `options` abbreviates
    code_hash: str
    inputs: list[Inputs] = []
    terms: list["Provenance | None"] = []  # None for a term whose origin is not known
    # The lengths of the result's dimensions, which tell if others were joined to it.
    sizes: dict[str, int] | None = None
    gaps: dict[str, list[str | int]] = {}  # its runs, suites and so on of which it has no input

    @classmethod
    def parse(cls, text: object) -> "Provenance | None":
        """Return the record in some JSON text, or None if that is not a record."""
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            return msgspec.json.decode(text, type=cls) if isinstance(text, str) else None
        return None

    @property
    def text(self) -> str:
        """The record as one line of JSON."""
        return msgspec.json.encode(self).decode()

    @property
    def marker(self) -> str:
        """The name of an attribute that only results of this query of the same data have.

        xarray's arithmetic drops an attribute in which two terms differ, but keeps one that only
        one term has. So `(a - b) / b` has the provenance of `b`, and only the markers show `a`.
        """
        return f"{ATTRIBUTE}_{fingerprint(self._identity())[:12]}"

    def _identity(self) -> object:
        """Return what tells this record from that of another query, or of other data."""
        inputs = [
            each if each.on_demand else msgspec.structs.replace(each, lake="", lake_id="", commit=0)
            for each in self.inputs
        ]
        terms = [term and term._identity() for term in self.terms]
        return [self.statistic, self.options_hash, self.code_hash, inputs, terms]

    def with_terms(self) -> Iterator["Provenance | None"]:
        """Yield this record, its terms, their terms and so on."""
        yield self
        for term in self.terms:
            yield from term.with_terms() if term else [None]


@functools.cache
def package_version() -> str:
    """Return the installed version of camels_lake."""
    return installed_version("camels-lake")


def is_marker(name: object) -> bool:
    """Return whether an attribute's name is a `Provenance.marker`."""
    return isinstance(name, str) and _MARKER.fullmatch(name) is not None


def without_provenance(attrs: dict[Any, Any]) -> dict[Any, Any]:
    """Return a copy of some attributes without the record and the markers."""
    return {k: v for k, v in attrs.items() if k != ATTRIBUTE and not is_marker(k)}


def record_in(attrs: dict[Any, Any]) -> Provenance | None:
    """Return the record in some attributes, or None if there is none that explains all markers."""
    record = Provenance.parse(attrs.get(ATTRIBUTE))
    return record if record and set(filter(is_marker, attrs)) <= {record.marker} else None


def packed_numbers(numbers: Iterable[int]) -> str:
    """Return whole numbers from zero up, in their order, as text such as "0-26,30"."""
    ranges = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(ranges)


def unpacked_numbers(text: str) -> list[int]:
    """Return the numbers that `packed_numbers` was given."""
    ranges = re.findall(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    spans = (range(int(first), int(last or first) + 1) for first, last in ranges)
    return [number for span in spans for number in span[:_MOST_IN_RANGE]]


def packed_names(names: Iterable[str]) -> list[str]:
    """Return the names of runs, in their order, in a short form such as ["CV_{0-26}", "Mine{}"]."""
    matches = ((_NUMBERED_NAME.fullmatch(name), name) for name in names)
    split = ((match[1], int(match[2])) if match else (name, None) for match, name in matches)
    packed = []
    for (stem, is_numbered), group in itertools.groupby(split, lambda s: (s[0], s[1] is not None)):
        numbers = [number or 0 for _, number in group]
        texts = [packed_numbers(numbers)] if is_numbered else [""] * len(numbers)
        packed += [f"{stem}{{{text}}}" for text in texts]
    return packed


def unpacked_names(packed: Iterable[str]) -> list[str]:
    """Return the names that `packed_names` was given."""
    names = []
    for stem, _, numbers in (item.rpartition("{") for item in packed):
        names += [f"{stem}{number}" for number in unpacked_numbers(numbers)] or [stem]
    return names
