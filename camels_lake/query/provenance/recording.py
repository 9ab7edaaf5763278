"""Making the provenance of a query from its selection."""

import functools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from camels_lake.box.reader import TWIN
from camels_lake.box.tracing import products_found
from camels_lake.query.provenance.fingerprints import with_fingerprints
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.results.dependencies import BoxKey
from camels_lake.results.entries import ResultEntry
from camels_lake.results.provenance.options import public_path, public_text
from camels_lake.results.provenance.record import (
    Inputs,
    Provenance,
    packed_names,
    packed_numbers,
)
from camels_lake.results.provenance_attributes import describe
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.format1_keys import describes_built_in
from camels_lake.schema.products import MEMBERS, PRODUCTS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import is_nbody
from camels_lake.schema.zooms import IS_TARGET
from camels_lake.store.log import CommitLog
from camels_lake.store.records import digest

_SUBFIND = "subfind"
# The fields that particles take from their halos. Tracers also have them as "ParentGroupMass".
_HALO_FIELD = re.compile(f"Group|Subhalo|{IS_TARGET}")


def query_provenance(
    selections: Sequence[Selection],
    name: str,
    options: Mapping[str, Any],
    products: Iterable[str],
) -> Provenance:
    """Return the provenance of a query that reads some products of the selected boxes."""
    products = tuple(products)
    inputs = [_inputs(each, _with_halos(products, each, options)) for each in selections]
    return describe(name, options, inputs=inputs)


def with_unread_parts(listed: SelectionList, read: Sequence[Selection]) -> list[Selection]:
    """Return the selections that were read, and then the suites and volumes that were only gaps."""
    names = {(selection.suite, selection.volume) for selection in read}
    unread = (part for part in listed.parts if (part.suite, part.volume) not in names)
    alike = (replace(part, user_fields=read[0].user_fields) for part in unread)
    return [*read, *(part.requiring(read[0].needs) for part in alike)]


def particles_provenance(selection: Selection, options: Mapping[str, Any]) -> Provenance:
    """Return the provenance of a box's particles, or of a cutout of them."""
    is_of_halo = any(options.get(name) is not None for name in ("halo", "subhalo"))
    products = (SNAPSHOT, _SUBFIND) if is_of_halo else (SNAPSHOT,)
    inputs = _inputs(selection, _with_halos(products, selection, options))
    code = ["particles", _user_fields(selection)] if selection.user_fields else None
    return describe("particles", options, inputs=[inputs], code=code)


def sweep_provenance(selection: Selection, call: StatisticCall) -> Provenance:
    """Return the provenance of a statistic of the selected boxes.

    What a user's function reads cannot be known before it runs, so all products count.
    """
    bound, statistic = call.bound, call.bound.statistic
    if statistic.is_built_in:
        products = *selection.needs, *bound.needs, *bound.optional_products
        products = _with_halos(products, selection, bound.options)
        code = _module_hash(statistic.definition.__module__)
    else:
        products, code = tuple(PRODUCTS), call.code_fingerprint
    record = describe(
        statistic.id,
        bound.options,
        inputs=[_inputs(selection, products, with_twins=bound.may_read_twin)],
        terms=call.captured.results,
        code=[code, _user_fields(selection)],
        option_hashes=call.option_fingerprints,
    )
    version = "" if statistic.version is None else public_text(str(statistic.version))
    return msgspec.structs.replace(
        record, statistic_version=version, built_in=statistic.is_built_in
    )


def stored_provenance(
    log: CommitLog, box: BoxKey, entry: ResultEntry, *, is_outdated: bool
) -> Provenance:
    """Return the provenance of one box's stored result, such as a job's, from its record.

    The inputs of an outdated result are no longer in the lake, so they count as unknown.
    """
    (run, snapshot), key, name = box, entry.key, entry.recipe.partition("(")[0]
    own = tuple(products_found(entry.reads.items()))
    of_twin = [(n.removeprefix(TWIN), v) for n, v in entry.reads.items() if n.startswith(TWIN)]
    selection = Selection(log, *run[:2], (log.runs[run],), (snapshot,), needs=own)
    inputs = _inputs(selection, (*own, *products_found(of_twin)), with_twins=bool(of_twin))
    is_built_in = not key.code if key else describes_built_in(entry.recipe)
    record = describe(
        key.statistic if key else name,
        {"recipe": entry.recipe} if is_built_in else {},  # a user's options could show anything
        inputs=[] if is_outdated else [inputs],
        terms=[None] if is_outdated else [],
        code=key.code if key and key.code else None,
        option_hashes={"options": key.options if key else entry.recipe},
    )
    if key is None:
        return record
    version = public_text(key.version)
    return msgspec.structs.replace(record, statistic_version=version, built_in=is_built_in)


def _inputs(selection: Selection, products: tuple[str, ...], *, with_twins: bool = False) -> Inputs:
    """Return the record of a selection's boxes, of which these products may be read."""
    log, snapshots = selection.log, selection.snapshots
    if MEMBERS in products:  # which follows from these two
        products += SNAPSHOT, _SUBFIND
    products = tuple(name for name in PRODUCTS if name in products)
    has_twins = not (selection.of_twins or is_nbody(selection.suite))
    location = log.storage.location
    inputs = Inputs(
        lake=public_text(location) if log.storage.is_remote else public_text(public_path(location)),
        lake_id=log.lake_id,
        commit=log.last_commit,
        suite=selection.suite,
        volume=selection.volume,
        runs=packed_names(run.name for run in selection.runs),
        snapshots="" if snapshots == (WHOLE_RUN,) else packed_numbers(map(int, snapshots)),
        nbody=selection.of_twins,
        stored_abundances=selection.stored_abundances,
        needs=selection.needs,
        products=products,
        twin_products=products if with_twins and has_twins else (),
        on_demand=selection.source is not None,
    )
    if selection.source:
        selection = replace(selection.at_snapshots(snapshots), source=None)
    return with_fingerprints(inputs, selection)


def _with_halos(
    products: tuple[str, ...], selection: Selection, options: Mapping[str, Any]
) -> tuple[str, ...]:
    """Add Subfind to the particles if the options name one of its fields, or a user's own field."""
    text = " ".join(_texts_in(options))
    names_user_field = not set(selection.user_fields or ()).isdisjoint(re.findall(r"\w+", text))
    may_read_halos = SNAPSHOT in products and (names_user_field or _HALO_FIELD.search(text))
    return (*products, _SUBFIND) if may_read_halos else products


def _texts_in(value: object) -> list[str]:
    """Return the strings that an option is or contains, at any depth."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OTU":
        value = value.ravel().tolist()
    if isinstance(value, list | tuple | Set):
        return [text for item in value for text in _texts_in(item)]
    return []


def _user_fields(selection: Selection) -> dict[str, str]:
    """Return the fingerprint of each of the user's derived fields, by name."""
    return {name: field.fingerprint for name, field in (selection.user_fields or {}).items()}


@functools.cache
def _module_hash(name: str) -> str:
    """Return a hash of the file of one of the package's modules."""
    return digest(Path(str(sys.modules[name].__file__)).read_bytes())
