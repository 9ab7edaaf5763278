"""Find particles by their IDs among several particle types, and read their fields.

A location is a pair: an index into a list of particle types, and a stored row of that type. Both
are NO_ID for a particle that was not found.
"""

from collections.abc import Sequence

import numpy as np

from camels_lake.box.catalogs.columns import missing_values
from camels_lake.box.derived_fields import source_fields_for
from camels_lake.box.particles.fields import FieldSource, ParticleField, read_rows
from camels_lake.errors import LakeError
from camels_lake.schema.fields import Units

# One field of several particle types, keyed by the index of each type that has it.
FieldByType = dict[int, ParticleField]


def open_for_each_type(types: Sequence[FieldSource], name: str, units: Units) -> FieldByType:
    """Open a field for each of some particle types that has it.

    Raises if no type has it, or if a type's source has it but it was not ingested.
    """
    fields, errors = {}, []
    for number, particles in enumerate(types):
        try:
            fields[number] = particles.field(name, units)
        except LakeError as error:
            table = particles.table
            needed = source_fields_for([name.partition("[")[0]])
            # Only what the source lacks is a gap. What was left out at ingestion can be added.
            if table:
                in_source = particles._reader.code.fields_serving(needed, table.source_fields)
                if in_source - set(table.columns):
                    raise
            errors.append(error)
    if not fields:
        raise errors[0]
    return fields


def empty_values(field: FieldByType, rows: int, *, gaps: bool) -> np.ndarray:
    """Return an array for `rows` values of a field, filled with NaN or NO_ID if it has `gaps`."""
    dtype = np.result_type(*(each.dtype for each in field.values()))
    row_shape = next(iter(field.values())).row_shape
    if gaps:
        return missing_values(np.empty((0, *row_shape), dtype), (rows,))
    return np.empty((rows, *row_shape), dtype)


def read_located(
    fields: Sequence[FieldByType], locations: np.ndarray, outputs: Sequence[np.ndarray]
) -> None:
    """Read fields at `locations`, in any order, into the same rows of the arrays `outputs`.

    A row is left as it is if its particle was not found, or is of a type that lacks the field.
    """
    for number in {number for field in fields for number in field}:
        targets = np.flatnonzero(locations[:, 0] == number)
        rows = locations[targets, 1]
        order = rows.argsort()
        targets, present = targets[order], [n for n, f in enumerate(fields) if number in f]
        arrays = read_rows([fields[n][number] for n in present], rows[order])
        for n, values in zip(present, arrays, strict=True):
            outputs[n][targets] = values


def expanded_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the numbers of some ranges one after another, given each one's start and length."""
    return (starts + counts - np.cumsum(counts)).repeat(counts) + np.arange(counts.sum())
