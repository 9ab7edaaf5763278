"""Helpers for statistics around halos: a real Arepo run read with h5py, and a planted cluster."""

import functools

import h5py
import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, A, H
from tests.helpers.known_membership import read_pieces
from tests.helpers.reference_statistics import (
    BOLTZMANN,
    ELECTRON_ENERGY,
    KILOPARSEC,
    PROTON,
    SUN,
    THOMSON,
)
from tests.helpers.small_lakes import VOLUME, write_run

RUN = "IllustrisTNG{}/L10n24/CV/CV_0"
CENTER, R200 = np.array([24_700.0, 150.0, 12_000.0]), 800.0  # across two faces of the box
EDGE, GAS_MASS, KELVIN, ELECTRONS = 2.5 * R200, 3000.0, 2e7, 1.16


class ArepoFiles:
    """The shared Arepo run at z = 0.5, read with h5py alone. Units are kpc/h and 1e10 Msun/h.

    Index it by the name of a gas field, or by a path such as "Group/GroupPos", to get float64.
    """

    def __init__(self, shared_data):
        root = shared_data / "arepo"
        self.arrays = read_pieces(root / "Sims" / RUN.format(""), "snapshot_008*.hdf5")
        self.arrays |= read_pieces(root / "FOF_Subfind" / RUN.format(""), "groups_008*.hdf5")
        self.twin = read_pieces(root / "Sims" / RUN.format("_DM"), "snapshot_008*.hdf5")
        with h5py.File(root / "Sims" / RUN.format("_DM") / "snapshot_008.hdf5") as file:
            header = dict(file["Header"].attrs)
        self.a, self.h, self.size = header["Time"], header["HubbleParam"], header["BoxSize"]
        self.twin_mass = header["MassTable"][1]
        self.kiloparsec = KILOPARSEC * self.a / self.h  # the unit of stored lengths, in physical cm

    def __getitem__(self, name):
        return self.arrays[name if "/" in name else f"PartType0/{name}"].astype(float)

    def offsets(self, center, positions=None):
        """Return the periodic offsets from a centre of some positions, by default the gas's."""
        offsets = (self["Coordinates"] if positions is None else positions) - center
        return offsets - self.size * np.round(offsets / self.size)

    def above(self, mass):
        """Return the IDs of the halos whose M200c exceeds a mass in Msun/h."""
        return np.flatnonzero(self["Group/Group_M_Crit200"] * 1e10 > mass)

    @property
    def kelvin(self):
        """The temperature of each gas cell, in K."""
        weight = (1 + 4 * 0.0789) / (1 + 0.0789 + self["ElectronAbundance"])
        return 2 / 3 * self["InternalEnergy"] * 1e10 * weight * PROTON / BOLTZMANN

    @property
    def hydrogen(self):
        """The number of hydrogen atoms in each gas cell."""
        return 0.76 * self["Masses"] * 1e10 * SUN / self.h / PROTON

    @property
    def compton(self):
        """What each gas cell adds to the Compton Y, in cm^2, whether or not it forms stars."""
        electrons = self.hydrogen * self["ElectronAbundance"]
        return THOMSON / ELECTRON_ENERGY * electrons * BOLTZMANN * self.kelvin


@pytest.fixture(scope="session")
def files(shared_data):
    """The arrays of the shared Arepo run, read without the package."""
    return ArepoFiles(shared_data)


@pytest.fixture(scope="session")
def arepo(shared_data, tmp_path_factory):
    """A lake of the shared Arepo run and its twin, with snapshots 0 and 8 and their catalogs."""
    return _ingest_arepo(shared_data, tmp_path_factory.getbasetemp() / "arepo-clusters")


@functools.cache  # or each module that imports the fixture would ingest again
def _ingest_arepo(shared_data, root):
    """Ingest the shared Arepo run into `root`, and return the lake."""
    products = ["snapshot", "subfind"]
    cl.ingest(shared_data / "arepo", root, snapshot=[0, 8], products=products, progress=False)
    return cl.open_lake(root, cache=False)


def isothermal_gas(cells=100_000):
    """Return gas cells of equal mass, evenly spaced in radius, so that density falls as 1/r^2."""
    number = np.arange(cells) + 0.5
    radius = EDGE * number / cells
    height, angle = 2 * (number * 0.7548776662 % 1) - 1, 2 * np.pi * (number * 0.5698402910 % 1)
    across = np.sqrt(1 - height**2)
    directions = np.stack([across * np.cos(angle), across * np.sin(angle), height], axis=1)
    energy = KELVIN * BOLTZMANN / PROTON * 1.5e-10 * (1.0789 + ELECTRONS) / (1 + 4 * 0.0789)
    constants = {
        "Masses": GAS_MASS / cells,
        "InternalEnergy": energy,
        "ElectronAbundance": ELECTRONS,
    }
    constants |= {"StarFormationRate": 0, "GFM_Metallicity": 0.004}
    gas = {name: np.full(cells, value, "f4") for name, value in constants.items()}
    gas["Density"] = (GAS_MASS / (4 * np.pi * EDGE * radius**2)).astype("f4")
    return {"PartType0": gas | {"Coordinates": (CENTER + radius[:, None] * directions) % BOX}}


def write_galaxy_cluster(root, data, run="CV_0", center=CENTER):
    """Write a run of these particles, with a catalog of a cluster and a group without R200c."""
    groups = {
        "GroupPos": np.array([center, [5000, 5000, 5000]], "f4"),
        "Group_M_Crit200": np.array([1e4, 0], "f4"),
        "Group_R_Crit200": np.array([R200, 0], "f4"),
        "GroupLenType": np.zeros((2, 6), "i4"),
    }
    write_run(root, data, run)
    folder = product_folder(root / "release", "FOF_Subfind", run, volume=VOLUME)
    write_catalog(folder, {"Group": groups})


def planted_y():
    """Return the Compton Y of all the gas of `isothermal_gas`, in physical Mpc^2."""
    electrons = ELECTRONS * 0.76 * GAS_MASS * 1e10 * SUN / H / PROTON
    return THOMSON / ELECTRON_ENERGY * electrons * BOLTZMANN * KELVIN / (1000 * KILOPARSEC) ** 2


MEGAPARSECS = A / H / 1000  # the unit of stored lengths, in physical Mpc
