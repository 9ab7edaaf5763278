"""The particles of one box as a lazy Dataset."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task

from camels_lake.box.box import Box, open_cutout
from camels_lake.box.field_names import Fields
from camels_lake.box.particles.apertures import CutoutOptions
from camels_lake.box.particles.by_id import IdRequest, ParticlesById
from camels_lake.box.particles.fields import ParticleField, read_rows
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.tracers import TRACERS_PER_JOIN
from camels_lake.box.tracing import reader_of
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.chunks import evenly_chunked, row_slices
from camels_lake.schema.fields import Units
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.store.records import digest, fingerprint

if TYPE_CHECKING:
    from camels_lake.box.particles.cutouts import CutoutRequest

# A task may have to decode a whole column, however few IDs it has, so the tasks are large.
_IDS_PER_TASK = 1 << 22


def lazy_particles(
    box: Box,
    token: str,
    species: str,
    fields: Fields,
    units: Units,
    cutout_options: CutoutOptions,
    recenter: bool,
) -> xr.Dataset:
    """Return a box's particles of one species as a lazy Dataset, for `Lake.particles`.

    The rows of a cutout are found now. `token` identifies the box in the names of the Dask tasks.
    """
    particles, arrays = Particles(reader_of(box), species), {}
    if cutout := open_cutout(particles, fields, cutout_options, units, recenter):
        parts = [(rows, len(rows)) for rows in cutout.row_blocks()]
        query = token, species, pickle.dumps(cutout.request)
        for name, field in cutout.fields.items():
            read = partial(_read_cutout_rows, box, species, name, cutout.request)
            arrays[name] = _lazy_field(field, read, parts, fingerprint([query, name]))
        return cutout.as_dataset(list(arrays.values()))
    opened, blocks = particles.open_fields(fields, units), particles.block_ranges()
    for name, field in opened.items():
        ranges = [(slice(start, stop), count) for start, stop, count in blocks]
        # Each task reads all the tracers' parents, so fewer and larger tasks are used.
        if field.inputs and particles.are_tracers:
            slices = row_slices(particles.stored_rows, TRACERS_PER_JOIN)
            ranges = [(rows, rows.stop - rows.start) for rows in slices]
        read = partial(_read_row_range, box, species, name, units)
        array = _lazy_field(field, read, ranges, fingerprint([token, species, units, name]))
        arrays[name] = evenly_chunked(array, BLOCK_ROWS)
    return particles.as_dataset(opened, arrays)


def lazy_particles_by_id(
    box: Box, token: str, request: IdRequest, fields: Fields, ids: np.ndarray
) -> xr.Dataset:
    """Return the particles that have some IDs as a lazy Dataset. Their rows are found now."""
    found = ParticlesById(reader_of(box), request, fields, ids)
    blocks = (found.locations[rows] for rows in row_slices(len(found.locations), _IDS_PER_TASK))
    parts, arrays = [(block, len(block)) for block in blocks], []
    query = token, pickle.dumps(request), digest(ids.tobytes())
    for name, example in found.examples.items():
        example = replace(example, dtype=request.allocate(found.fields[name], 0).dtype)
        read = partial(_read_locations, box, request, name)
        arrays.append(_lazy_field(example, read, parts, fingerprint([query, name])))
    return found.as_dataset(arrays)


def _read_locations(box: Box, request: IdRequest, name: str, locations: np.ndarray) -> np.ndarray:
    """Read one field of the particles that were found by ID."""
    prepare_process()
    field = request.open_field(request.types(reader_of(box)), name)
    return request.read([field], locations)[0]


def _lazy_field(
    field: ParticleField, read: Callable[[Any], Any], parts: Sequence[tuple[Any, int]], token: str
) -> da.Array:
    """Return one particle field as a Dask array, with a chunk for each of `parts`.

    Each part is a pair: the rows to pass to `read`, and the number of rows that it will return.
    """
    layer, tasks = f"read-particles-{token}", {}
    for block, (rows, _) in enumerate(parts):
        key = (layer, block, *[0] * len(field.row_shape))
        tasks[key] = Task(key, read, rows)
    chunks = (tuple(count for _, count in parts), *((n,) for n in field.row_shape))
    return da.Array(tasks, layer, chunks, meta=np.empty((0,) * len(chunks), field.dtype))


def _read_row_range(box: Box, species: str, name: str, units: Units, rows: slice) -> np.ndarray:
    """Read one field for the particles of a species that lie within a range of stored rows."""
    prepare_process()
    particles, ends = Particles(reader_of(box), species), (rows.start, rows.stop)
    return particles.field(name, units).read(*ends)[particles.species_rows(*ends)]


def _read_cutout_rows(
    box: Box, species: str, name: str, request: "CutoutRequest", rows: np.ndarray
) -> np.ndarray:
    """Read one field of a cutout at these stored rows."""
    prepare_process()
    return read_rows([request.field(Particles(reader_of(box), species), name)], rows)[0]
