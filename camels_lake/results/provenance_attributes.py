"""Attaching provenance to a result, reading it back, and passing it on to derived results."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import msgspec
import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.provenance.options import is_secret, public_options, public_text
from camels_lake.results.provenance.record import (
    ATTRIBUTE,
    Inputs,
    Provenance,
    is_marker,
    package_version,
    record_in,
    unpacked_names,
    unpacked_numbers,
    without_provenance,
)
from camels_lake.runtime.text_encoding import encode_text
from camels_lake.schema.products import ROW
from camels_lake.schema.saved_names import with_saved_names
from camels_lake.schema.suites import nbody_name
from camels_lake.store.records import fingerprint

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", xr.DataArray, xr.Dataset)

_LABELS = "suite", "volume", "run", "snapshot"


def describe(
    statistic: str,
    options: Mapping[str, Any],
    *,
    inputs: Iterable[Inputs] = (),
    terms: Iterable[Provenance | None] = (),
    code: object = None,
    option_hashes: Mapping[str, str] | None = None,
) -> Provenance:
    """Return the record of a query or summary.

    `code` identifies any code other than the package's own. Results among the options become
    further `terms`, unless the options have been fingerprinted already, as `option_hashes`.
    """
    terms = list(terms)
    if option_hashes is None:
        arrays = {name: v for name, v in options.items() if isinstance(v, xr.DataArray)}
        terms += terms_among(arrays.values())
        fingerprinter, values = Fingerprinter(), {name: v.values for name, v in arrays.items()}
        option_hashes = fingerprinter.of_variables({**options, **values})
        terms += fingerprinter.results
    # Even the hash of a password would let it be guessed.
    hashes = {name: value for name, value in option_hashes.items() if not is_secret(name)}
    return Provenance(
        package="camels_lake",
        version=package_version(),
        statistic=public_text(statistic),
        options=public_options(dict(options)),
        options_hash=fingerprint(hashes),
        code_hash=fingerprint([ascii(statistic), package_version()] if code is None else code),
        inputs=list(inputs),
        terms=terms,
    )


def record_attrs(record: Provenance | None) -> dict[str, str]:
    """Return the attributes in which a record travels, or none for None."""
    return {ATTRIBUTE: record.text, record.marker: record.statistic} if record else {}


def with_provenance(result: R, record: Provenance) -> R:
    """Return a result that has this record in place of any other, as has each of its variables.

    As this is the last step of every query, it also makes the result safe to save: text gets its
    encoding, and variables get names that netCDF and Zarr can store.
    """
    sizes = {str(dim): size for dim, size in result.sizes.items()}
    record, gaps = msgspec.structs.replace(record, sizes=sizes, gaps={}), {}
    for name in filter(result.indexes.__contains__, _LABELS):
        recorded = _recorded_labels(record, name)
        if recorded and (others := [n for n in result[name].values.tolist() if n not in recorded]):
            gaps[name] = others
    attrs = record_attrs(msgspec.structs.replace(record, gaps=gaps))
    result = result.copy(deep=False)
    holders: list[Any] = [result]
    if isinstance(result, xr.Dataset):
        holders += [result.variables[name] for name in result.data_vars]
    for holder in holders:
        holder.attrs = without_provenance(holder.attrs) | attrs
    # Elsewhere the coordinates are parameters, which `cl.ensemble` looks up by their own names.
    return encode_text(with_saved_names(result, coords=ROW in result.dims))


def derived_from(
    result: R, name: str, terms: Sequence[Any], options: Mapping[str, Any] | None = None
) -> R:
    """Return a result with the provenance of the function `name` of some other results."""
    return with_provenance(result, describe(name, options or {}, terms=map(provenance_of, terms)))


def records_provenance(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function of results, so that what it returns names them as its terms."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def recording(*arguments: P.args, **keywords: P.kwargs) -> Any:
        """Return the function's result, or each of a tuple of them, with its provenance."""
        returned, given = function(*arguments, **keywords), signature.bind(*arguments, **keywords)
        given.apply_defaults()
        found = {name: _results_in(value) for name, value in given.arguments.items()}
        terms = [term for results in found.values() for term in results]
        options = {name: value for name, value in given.arguments.items() if not found[name]}
        if isinstance(returned, tuple):
            return tuple(derived_from(each, function.__name__, terms, options) for each in returned)
        return derived_from(cast(Any, returned), function.__name__, terms, options)

    return recording


def _results_in(value: object) -> list[object]:
    """Return the xarray objects or DataFrames that an argument is, or lists."""
    if isinstance(value, list | tuple):
        return [result for item in value for result in _results_in(item)]
    return [value] if isinstance(value, xr.DataArray | xr.Dataset | pd.DataFrame) else []


def joined_record(records: Sequence[Provenance | None]) -> Provenance:
    """Return one record for several: of one query if they differ only in their inputs."""
    known = [record for record in records if record]
    queries = [msgspec.structs.replace(record, inputs=[], sizes=None, gaps={}) for record in known]
    if known and len(known) == len(records) and all(query == queries[0] for query in queries):
        inputs = [each for record in known for each in record.inputs]
        return msgspec.structs.replace(known[0], inputs=inputs)
    return describe("join", {}, terms=records)


def provenance_of(result: Any) -> Provenance | None:
    """Return the record that accounts for all of an xarray object or DataFrame, or else None.

    A Dataset's variables may come from several queries, which are then the record's terms.
    """
    if not isinstance(result, xr.DataArray | xr.Dataset | pd.DataFrame):
        return None
    holders: list[tuple[dict[Any, Any], Any]] = [(result.attrs, None)]
    if isinstance(result, xr.Dataset):
        holders += [(result.variables[name].attrs, name) for name in result.data_vars]
    records: dict[str, Provenance | None] = {}
    checked = set()
    for attrs, name in holders:
        text, markers = attrs.get(ATTRIBUTE), frozenset(filter(is_marker, attrs))
        # The dimensions of a Dataset's other variables are no sign that this one was joined.
        dims = None if name is None else result.variables[name].dims
        if (text is None and not markers) or (str(text), markers, dims) in checked:
            continue
        checked.add((str(text), markers, dims))
        record = record_in(attrs)
        if name is None and isinstance(result, xr.Dataset):
            fits = record and _has_labels(record, result)
        else:
            part = result if name is None else result[name]
            is_checked = str(text) in records  # whose labels are those of the whole Dataset
            fits = record and _has_sizes(record, part) and (is_checked or _has_labels(record, part))
        if not fits:
            return None
        records[str(text)] = record
    if len(records) > 1:
        return describe("merge", {}, terms=records.values())
    return next(iter(records.values()), None)


def terms_among(values: Iterable[Any]) -> list[Provenance | None]:
    """Return `provenance_of` each value that came from a lake, as its markers show."""
    attrs = ((value, getattr(value, "attrs", ())) for value in values)
    return [provenance_of(value) for value, names in attrs if any(map(is_marker, names))]


def provenance_text(result: Any) -> str:
    """Return `provenance_of` a result as JSON, or "" if it has none."""
    record = provenance_of(result)
    return record.text if record else ""


def _has_sizes(record: Provenance, result: xr.DataArray | pd.DataFrame) -> bool:
    """Return whether a result has no dimension along which others may have been joined to it.

    `xr.concat` and appending to Zarr keep the attributes of only one of the parts.
    """
    if record.sizes is None:
        return True
    sizes = {ROW: len(result)} if isinstance(result, pd.DataFrame) else result.sizes
    for dim, size in sizes.items():
        if dim in record.sizes:
            if size > record.sizes[str(dim)]:
                return False
        elif dim in _LABELS:  # as after groupby("run")
            if size > len(_recorded_labels(record, str(dim))):
                return False
        elif size > 1:
            return False
    return True


def _has_labels(record: Provenance, result: Any) -> bool:
    """Return whether a record covers every suite, volume, run and snapshot that labels a result."""
    present = result.columns if isinstance(result, pd.DataFrame) else result.coords
    for name in _LABELS:
        if name in present and (recorded := _recorded_labels(record, name)):
            labels = pd.unique(np.ravel(result[name].values).astype(object))
            if not set(labels[pd.notna(labels)]) <= recorded.union(record.gaps.get(name, ())):
                return False
    return True


def _recorded_labels(record: Provenance, name: str) -> set[object]:
    """Return the suites, volumes, runs or snapshots of a record's inputs; none if any will do."""
    inputs = [each for term in record.with_terms() if term for each in term.inputs]
    if name == "suite":
        return {suite for each in inputs for suite in (each.suite, nbody_name(each.suite))}
    if name == "volume":
        return {each.volume for each in inputs}
    if name == "run":
        return {run for each in inputs for run in unpacked_names(each.runs)}
    if not all(each.snapshots for each in inputs):
        return set()
    return {number for each in inputs for number in unpacked_numbers(each.snapshots)}
