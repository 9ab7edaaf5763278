"""Tokens that identify lazy queries, so that Dask computes the tasks of identical ones once.

A token is the part of a task's name that Dask compares. It must differ if any value could.
"""

import uuid

from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.worker import SweepSpec
from camels_lake.results.capture.captured import uncaptured_field_reason
from camels_lake.store.records import digest, fingerprint


def selection_token(selection: Selection) -> str:
    """Return a token for the selected boxes, in the state that the lake had when it was opened.

    It is random if one of the user's derived fields could not be copied.
    """
    log = selection.log
    lake = log.storage.location, log.lake_id, log.entries
    runs = selection.suite, selection.volume, [run.name for run in selection.runs]
    outputs = [int(number) for number in selection.snapshots]
    fields = {name: field.fingerprint for name, field in (selection.user_fields or {}).items()}
    if uncaptured_field_reason(fields):
        return uuid.uuid4().hex
    settings = selection.dims, selection.of_twins, selection.needs, selection.stored_abundances
    boxes = [lake, runs, outputs, settings, selection.photometry_gaps, fields]
    if source := selection.source:
        limits = source.max_fetch, source.limit and source.limit.max_bytes
        boxes += [source.offer.remembered.name, limits, digest(selection.grid.present.tobytes())]
    return fingerprint(boxes)


def sweep_token(spec: SweepSpec, selection: Selection) -> str:
    """Return a token for a statistic of the selected boxes.

    It is random if a second query could give other values. A function without a version may draw
    random numbers or read a file, and a box that failed and was left out may work the next time.
    """
    call, cache = spec.call, spec.call.cache
    is_repeatable = call.keys or (call.bound.statistic.is_built_in and not call.captured.problem)
    if not is_repeatable or spec.failures_are_gaps:
        return uuid.uuid4().hex
    digests = [(part, key.digest) for part, key in call.keys.items()]
    identity = digests or call.captured.fingerprints  # a built-in without a version has no keys
    device = call.bound.options["device"] if call.bound.statistic.on_gpu else None
    read_from = [storage.location for storage in cache.read_from]
    write_to = [(target.storage.location, float(target.cap)) for target in cache.write_to]
    return fingerprint(
        [selection_token(selection), identity, device, read_from, write_to, spec.absences_are_gaps]
    )


def schema_token(schema: ResultSchema) -> str:
    """Return a token for how a schema converts, transposes and checks results."""
    variables = [
        (name, variable.dims, variable.data.shape, variable.data.dtype.str, variable.role)
        for name, variable in schema.example.variables.items()
    ]
    units = [str(variable.attrs.get("units")) for variable in schema.example.variables.values()]
    labels = {
        name: digest(schema.example.variables[name].values.tobytes()) for name in schema.shared
    }
    return fingerprint(
        [variables, units, labels, schema.example.sole_variable, schema.from_template]
    )
