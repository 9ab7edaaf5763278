"""The statistics behind `Trees.follow` of a species: halos' particles, and those of given IDs.

They are statistics so that they are cached, fetched and sent to workers like any other.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import ID, NO_ID, PARTICLE_POSITIONS, Box, CutoutRequest, scan_bytes
from camels_lake.kernels.spatial.cutouts import nearest_image
from camels_lake.results import statistic
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import QUANTITIES, Units, dimensions_of
from camels_lake.schema.products import ROW, SNAPSHOT
from camels_lake.stats.halos.samples import HALO_PRODUCTS, HaloSample, HaloStatistic, Length

_BYTES_PER_ID, _BYTES_PER_FIELD = 128, 64


@dataclass(frozen=True, kw_only=True)
class HaloParticles(HaloStatistic):
    """Read the members of each chosen halo, or with `radius` all particles in a sphere around it.

    The result has a row for each particle, halo by halo. Its coordinate `id` is the halo's.
    """

    species: str
    fields: tuple[str, ...]
    radius: Length | None
    units: Units
    recenter: bool

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        self._region(box, empty=True)
        particles, variables = box.species(self.species), {}
        anywhere = box.apertures(center=(0, 0, 0), radius=0, units=self.units)
        request = CutoutRequest(anywhere, self.units, self.recenter)
        for name in self.fields:
            field = request.field(particles, name)
            values = np.empty((0, *field.row_shape), field.dtype)
            variables[name] = xr.Variable(_dims(name, values), values, field.attrs)
        return xr.Dataset(variables, {ID: (ROW, np.empty(0, np.int64))})

    def memory(self, box: Box) -> int:
        """Return the bytes of the scan and the table, from an upper limit on the table's length."""
        particles, rows = box.species(self.species), 0
        if particles.is_matter:
            _, region = self._region(box, empty=False)
            rows = int(box.visit(self.species, units=self.units, **region).most_rows().sum())
        table = (
            min(rows or particles.stored_rows, particles.stored_rows)
            * _BYTES_PER_FIELD
            * len(self.fields)
        )
        return min(scan_bytes(particles, 3 * len(self.fields)) + table, memory.budget)

    def _region(self, box: Box, *, empty: bool) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the IDs of the halos, and the options of `Box.cutouts` that choose them."""
        sample = HaloSample(
            box, self, "comoving" if self.units == "code" else self.units, empty=empty
        )
        return sample.ids, {sample.kind.removesuffix("s"): sample.ids, "radius": self.radius}

    def compute(self, box: Box) -> xr.Dataset:
        """Read the halos' particles in one pass, and return them as one table."""
        ids, region = self._region(box, empty=False)
        by_halo = dict(
            box.cutouts(
                self.species, self.fields, units=self.units, recenter=self.recenter, **region
            )
        )
        cutouts, empty = [by_halo[number] for number in range(len(ids))], self.template(box)
        variables = {
            name: (
                example.dims,
                np.concatenate([example.values, *(each[name].values for each in cutouts)]),
                example.attrs,
            )
            for name, example in empty.items()
        }
        counts = [each.sizes["particle"] for each in cutouts]
        return xr.Dataset(variables, {ID: (ROW, ids.repeat(counts))})


def _dims(name: str, values: np.ndarray) -> list[str]:
    """Return the dimensions of a particle field's values in a table."""
    return [ROW, *dimensions_of(name, values.shape[1:])[1:]]


@dataclass(frozen=True, eq=False)
class ParticleIds:
    """The IDs of the particles of several halos one after another, and the number that each has."""

    ids: np.ndarray
    counts: np.ndarray
    digest: str = ""  # a hash of both

    def __repr__(self) -> str:
        """Return a short text that identifies the IDs, since it goes into cache keys."""
        return f"<{len(self.ids)} IDs {self.digest}>"


@dataclass(frozen=True, kw_only=True)
class FollowedParticles:
    """Read the particles that have some IDs, with a row of NaN for an absent or ambiguous one.

    With `centers`, positions are nearest images about the object of `kind` that has each halo's ID
    in that list, and are NaN if the ID is NO_ID. Without `particles` the table has no rows.
    """

    species: str
    fields: tuple[str, ...]
    units: Units
    kind: str | None = None
    particles: ParticleIds | None = None
    centers: tuple[int, ...] | None = None

    def needs(self) -> tuple[str, ...]:
        """Return the products that are read: the catalog too, if positions are recentred."""
        return (SNAPSHOT,) if self.centers is None else HALO_PRODUCTS

    def memory(self, box: Box) -> int:
        """Return the bytes of the index of IDs and of the fields."""
        count = len(self.particles.ids) if self.particles else 0
        return count * (_BYTES_PER_ID + _BYTES_PER_FIELD * len(self.fields))

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return self._table(box, ParticleIds(np.empty(0, np.uint64), np.empty(0, int)), ())

    def compute(self, box: Box) -> xr.Dataset:
        """Find the particles, and return their table."""
        if self.particles is None:
            return self.template(box)
        return self._table(box, self.particles, self.centers or ())

    def _table(self, box: Box, particles: ParticleIds, centers: tuple[int, ...]) -> xr.Dataset:
        """Return the fields of some particles, their `particle_type` and their `copies`."""
        # About the box's corner, positions are converted in float64, and so keep all their digits.
        centering: dict[str, Any] = {"center": (0, 0, 0), "recenter": True}
        found = box.particles(
            self.species,
            self.fields,
            units=self.units,
            ids=particles.ids,
            missing="nan",
            duplicates="nan",
            **({} if self.centers is None else centering),
        )
        table = {name: found.variables[name] for name in (*self.fields, "copies")}
        types = found.particle_type.values
        types = np.where(types == NO_ID, np.nan, types).astype(np.float32)
        table["particle_type"] = xr.Variable("particle", types, {"long_name": "particle type"})
        if self.centers is not None:
            origins = self._origins(box, np.array(centers, int)).repeat(particles.counts, axis=0)
            size = box.header.box_size * QUANTITIES["length"].scale(self.units, box.header.frame)
            for name in self.fields:
                vector, _, component = name.removesuffix("]").partition("[")
                if vector in PARTICLE_POSITIONS:
                    offsets = table[name].values - origins[:, int(component) if component else ...]
                    table[name] = table[name].copy(data=nearest_image(offsets, size))
        return xr.Dataset(table).rename(particle=ROW)

    def _origins(self, box: Box, ids: np.ndarray) -> np.ndarray:
        """Return the positions of some objects over (object, xyz), with NaN for NO_ID."""
        origins = np.full((len(ids), 3), np.nan)
        chosen = box.halos(str(self.kind), ids[ids != NO_ID], units=self.units)
        origins[ids != NO_ID] = chosen.centers()
        return origins


halo_particles = statistic(HaloParticles, id="halo_particles", version=1, needs=HALO_PRODUCTS)
followed_particles = statistic(FollowedParticles, id="followed_particles", version=1)
