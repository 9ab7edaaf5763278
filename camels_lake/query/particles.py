"""The particles of one box as a lazy Dataset."""

import uuid

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task

from camels_lake.box.box import Box
from camels_lake.box.particles import Fields, Particles
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.chunks import evenly_chunked
from camels_lake.schema.fields import Units
from camels_lake.store.manifest import BLOCK_ROWS


def lazy_particles(box: Box, species: str, fields: Fields, units: Units) -> xr.Dataset:
    particles = Particles(box.stored, species)
    opened, blocks, token = particles.open(fields, units), particles.blocks(), uuid.uuid4().hex
    arrays = {}
    for number, (name, field) in enumerate(opened.items()):
        layer, tasks = f"read-particles-{number}{token}", {}
        for block, (start, stop, _) in enumerate(blocks):
            key = (layer, block, *[0] * len(field.row_shape))
            tasks[key] = Task(key, _read, box, species, name, units, start, stop)
        chunks = (tuple(count for _, _, count in blocks), *((n,) for n in field.row_shape))
        meta = np.empty((0,) * len(chunks), field.dtype)
        arrays[name] = evenly_chunked(da.Array(tasks, layer, chunks, meta=meta), BLOCK_ROWS)
    return particles.dataset(opened, arrays)


def _read(box: Box, species: str, name: str, units: Units, start: int, stop: int) -> np.ndarray:
    prepare_process()
    particles = Particles(box.stored, species)
    return particles.field(name, units).read(start, stop)[particles.members(start, stop)]
