"""A synthetic zoom in the layout of GZ28, written with plain h5py. Units are kpc/h and 1e10 Msun/h.

Halo 0 has most particles, but lies at the edge of the high-resolution region and is contaminated.
Halo 1 is the target. Halo 2 has a little coarse matter, and the smaller ones have none.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tests.helpers.handmade_halos import write_catalog
from tests.helpers.handmade_snapshots import DM_MASS, write_snapshot

SIZE, REGION = 200_000.0, 7_000.0  # the side of the box, and the radius of the resolved region
MIDDLE = (99_000.0, 103_000.0, 100_100.0)
CORNER = (199_800.0, 300.0, 1_500.0)  # so that the region straddles three faces of the box
TARGET = 1


@dataclass(frozen=True)
class Zoom:
    """The particles and the catalog of a zoom, which has about `particles` of each fine type."""

    particles: int = 6000
    halos: int = 12
    center: tuple[float, float, float] = CORNER
    seed: int = 0

    @cached_property
    def _halos(self):
        """Each halo's position, radius, and number of members over (halo, particle type)."""
        rng, ranks = np.random.default_rng(self.seed), np.arange(self.halos)
        shares = np.append([0.21, 0.2], 0.03 / ranks[1:-1])
        counts = np.zeros((self.halos, 6), "i4")
        counts[:, 0] = counts[:, 1] = np.maximum(shares * self.particles, 20)
        counts[:3, 2] = counts[:3, 1] * [0.02, 0.002, 0.004] + 1
        offsets = _in_shell(rng, self.halos, 900, 0.8 * REGION, slope=2)
        offsets[0], offsets[TARGET] = [0.95 * REGION, 0, 0], 0
        positions = ((self.center + offsets) % SIZE).astype("f4")
        return positions, (760 * np.cbrt(shares / 0.2)).astype("f4"), counts

    @cached_property
    def data(self):
        """The fields by particle type and name, in group order. Gas outside is coarse too."""
        rng, (centers, radii, counts) = np.random.default_rng(self.seed + 1), self._halos
        data = {}
        for kind in range(3):
            hosts = np.arange(self.halos).repeat(counts[:, kind])
            parts = [centers[hosts] + radii[hosts, None] * _in_shell(rng, len(hosts), 0, 1, 2)]
            if kind != 2:
                parts.append(self.center + _in_shell(rng, self.particles // 2, 0, REGION))
            if kind != 1:
                parts.append(self.center + _in_shell(rng, self.particles // 8, REGION, 2 * REGION))
                far = rng.uniform(0, SIZE, (self.particles // 4, 3))
                parts.append(far[np.linalg.norm(offsets_from(self.center, far), axis=1) > REGION])
            positions = np.concatenate(parts) % SIZE
            rows = len(positions)
            fields = {"Coordinates": positions, "ParticleIDs": np.arange(rows) + (kind << 40) + 1}
            if kind != 1:
                masses = np.full(rows, 8 * DM_MASS if kind else DM_MASS / 5, "f4")
                masses[-len(parts[-1]) :] *= 512
                fields["Masses"] = masses
            data[f"PartType{kind}"] = fields
        rows = len(data["PartType0"]["Masses"])
        ranges = {
            "Density": (1e-9, 1e-5),
            "InternalEnergy": (1e2, 1e5),
            "GFM_Metallicity": (0, 0.02),
        }
        ranges |= {"ElectronAbundance": (0, 1.2), "StarFormationRate": (-9, 1)}
        for name, (low, high) in ranges.items():
            data["PartType0"][name] = rng.uniform(low, high, rows).clip(0).astype("f4")
        return data

    @cached_property
    def catalog(self):
        """The groups, each with one subhalo that has the first three quarters of its members."""
        centers, radii, counts = self._halos
        particle_masses = np.array([1 / 5, 1, 8, 0, 0, 0], "f4") * np.float32(DM_MASS)
        masses, bound = counts.astype("f4") * particle_masses, counts * 3 // 4
        numbers = np.arange(self.halos, dtype="i4")
        groups = {"GroupPos": centers, "GroupLenType": counts, "GroupMassType": masses}
        groups |= {"GroupMass": masses.sum(axis=1), "Group_M_Crit200": masses.sum(axis=1)}
        groups |= {"Group_R_Crit200": radii, "GroupFirstSub": numbers}
        subhalos = {"SubhaloPos": centers, "SubhaloGrNr": numbers, "SubhaloLenType": bound}
        subhalos |= {"SubhaloMassType": bound.astype("f4") * particle_masses}
        subhalos |= {"SubhaloHalfmassRad": radii / 2}
        return {"Group": groups | {"GroupNsubs": np.ones_like(numbers)}, "Subhalo": subhalos}

    def masses(self, kind):
        """Return the masses of the particles of type number `kind`, as float64."""
        fields = self.data[f"PartType{kind}"]
        return fields.get("Masses", np.full(len(fields["Coordinates"]), DM_MASS)).astype(float)

    def offsets(self, kind, halo):
        """Return the periodic offsets of the particles of type number `kind` from a halo."""
        return offsets_from(self._halos[0][halo], self.data[f"PartType{kind}"]["Coordinates"])

    def write_snapshot(self, folder, **options):
        """Write the snapshot into a run's folder."""
        header = {"BoxSize": SIZE} | options.pop("header", {})
        write_snapshot(folder, self.data, prefix="snap", header=header, **{"pieces": 2} | options)

    def write_catalog(self, folder):
        """Write the Subfind catalog into a run's folder."""
        write_catalog(folder, self.catalog, prefix="fof_subhalo_tab", header={"BoxSize": SIZE})

    def write(self, root, run="GZ28_0", **options):
        """Write the snapshot and the catalog where the release has them, under `root`."""
        self.write_snapshot(Path(root, "Sims/IllustrisTNG/zoom/GZ28", run), **options)
        self.write_catalog(Path(root, "FOF_Subfind/IllustrisTNG/zoom/GZ28", run))


def offsets_from(center, positions):
    """Return the nearest periodic images of positions, relative to a centre."""
    offsets = positions - np.asarray(center, float)
    return offsets - SIZE * np.round(offsets / SIZE)


def _in_shell(rng, count, inner, outer, slope=0):
    """Return random offsets between two radii, with a density that falls as r^-slope."""
    directions, power = rng.normal(size=(count, 3)), 3 - slope
    radii = rng.uniform(inner**power, outer**power, (count, 1)) ** (1 / power)
    return radii * directions / np.linalg.norm(directions, axis=1, keepdims=True)
