"""The synthetic archives that the contenders work on."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

import camels_lake as cl

FIELDS = (
    *("Masses", "Velocities", "ParticleIDs", "Density", "InternalEnergy", "ElectronAbundance"),
    *("NeutralHydrogenAbundance", "StarFormationRate", "GFM_Metallicity", "GFM_Metals"),
    "MagneticField",
)


@dataclass(frozen=True)
class Shape:
    """Hydro boxes at the release's resolution, in gzip pieces by default with float64 positions."""

    name: str
    label: str
    particles: int
    runs: int = 1
    snapshots: Sequence[int] = (90,)
    twins: bool = False
    fields: Sequence[str] = FIELDS
    then: Callable[[Path], None] | None = None  # changes what was written

    @property
    def size(self) -> float:
        return 25 * max(self.particles, 128) / 256  # a smaller box would have no clusters

    def write(self, root: Path, product: str) -> None:
        cl.synthetic.write_archive(
            root,
            runs=[f"CV_{number}" for number in range(self.runs)],
            snapshots=self.snapshots,
            products=product,
            particles=self.particles,
            box_size=self.size,
            volume=f"L{self.size:.0f}n{self.particles}",
            pieces=max(2, self.particles // 32),
            twins=self.twins,
            tracers=False,
            fields=self.fields,
        )
        if self.then:
            self.then(root)


def _keep_the_twin(root: Path) -> None:
    for suite in root.glob("*/IllustrisTNG"):
        if suite.with_name("IllustrisTNG_DM").exists():
            shutil.rmtree(suite)


def _gather_a_cluster(root: Path) -> None:
    """Move half of all particles into one isothermal sphere, across a corner of the box."""
    random = np.random.default_rng(0)
    for path in root.rglob("snap*.hdf5"):
        with h5py.File(path, "r+") as file:
            size = file["Header"].attrs["BoxSize"]
            for kind in (name for name in file if name.startswith("PartType")):
                positions = file[kind]["Coordinates"][:]
                moved = positions[::2]
                directions = random.normal(size=moved.shape)
                directions /= np.linalg.norm(directions, axis=1, keepdims=True)
                moved[:] = size * (0.01 + random.uniform(0, 0.05, (len(moved), 1)) * directions)
                file[kind]["Coordinates"][:] = positions % size


def store_float32_coordinates(root: Path) -> None:
    """Round the coordinates to float32, as today's release stores them."""
    for path in root.rglob("snap*.hdf5"):
        rounded = path.with_suffix(".rounded")  # HDF5 does not give back a deleted dataset's space
        with h5py.File(path) as old, h5py.File(rounded, "w") as new:
            for name, group in old.items():
                new.create_group(name).attrs.update(group.attrs)
                for field, dataset in group.items():
                    if field == "Coordinates":
                        copy = new[name].create_dataset_like(field, dataset, dtype=np.float32)
                        copy[:] = dataset[:].astype(np.float32)
                        copy.attrs.update(dataset.attrs)
                    else:
                        old.copy(dataset, new[name])
        rounded.replace(path)


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("256", "2 x 256³", 256),
        Shape("512", "2 x 512³", 512),
        Shape("float32", "2 x 256³, float32", 256, then=store_float32_coordinates),
        Shape("32", "2 x 32³", 32),
        Shape("odd", "2 x 105³", 105),
        Shape("early", "2 x 144³, z = 15", 144, snapshots=(0,)),
        Shape("cluster", "2 x 120³, half in one cluster", 120, then=_gather_a_cluster),
        Shape("nbody", "176³, N-body", 176, twins=True, then=_keep_the_twin),
        Shape("pair", "2 x 160³ and its twin", 160, twins=True),
        Shape("series", "91 snapshots of 2 x 40³", 40, snapshots=range(91)),
        Shape(
            "branches",
            "5 outputs of 2 x 128³",
            128,
            snapshots=(44, 61, 73, 81, 90),
            fields=FIELDS[:4],
        ),
        Shape("runs", "8 runs of 2 x 96³", 96, runs=8),
    )
}
