"""A tiny source and its lake, for tests of dropping, gc and faults."""

import os
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np

import camels_lake as cl
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot

NOISE = np.random.default_rng(0).integers(0, 2**63, (250, 200))  # 400 kB, compressed or not


def gas_mass(box):
    """Return a box's total gas mass in code units. This is a statistic with a tiny result."""
    return float(box.particles("gas", "Masses", units="code").Masses.sum())


def image(box, shift=0):
    """Return a 400 kB array that depends on the box. This is a statistic with a large result."""
    return NOISE - shift - int(1e6 * gas_mass(box))


@contextmanager
def once_before(owner, name, action):
    """Run `action` just before the first call of `owner.name`, and assert that the call came."""
    original, pending = getattr(owner, name), [action]

    def call(*args, **options):
        if pending:
            pending.pop()()
        return original(*args, **options)

    with mock.patch.object(owner, name, call):
        yield
    assert not pending


class SourceAndLake:
    """A source folder and a lake under one root, with shortcuts to write and inspect them."""

    def __init__(self, root, lake=None):
        self.source, self.lake = root / "source", lake or root / "lake"

    def write(self, run="CV_0", seed=0, suite="IllustrisTNG"):
        """Write one run's snapshot at z = 1 into the source, and return its gas mass."""
        data = random_particles(gas=0 if suite.endswith("_DM") else 40, dm=50, seed=seed)
        write_snapshot(run_folder(self.source, run, suite=suite), data)
        return float(data["PartType0"]["Masses"].sum()) if "PartType0" in data else 0

    def link(self, run, to="CV_0"):
        """Make a run's source folder a symbolic link to another run's."""
        run_folder(self.source, run).symlink_to(run_folder(self.source, to))

    def ingest(self, **options):
        """Ingest the source, and return the actions taken, sorted by the stored products' names."""
        report = cl.ingest(self.source, self.lake, progress=False, **options)
        return [outcome.action for outcome in sorted(report.outcomes, key=lambda o: o.unit)]

    def verify(self, **options):
        """Verify the lake against the source, and return the report."""
        return cl.verify(self.lake, self.source, progress=False, **options)

    def open(self, run="CV_0", **options):
        """Open the lake, and select one run at z = 1."""
        return cl.open_lake(self.lake, **options).sel(run=run, snapshot=61)

    def mass(self, run="CV_0"):
        """Return a run's gas mass, read from the lake's particles."""
        return gas_mass(self.open(run).box())

    def files(self, pattern="**/*"):
        """Return the paths of the lake's files that match a glob pattern."""
        return {path for path in self.lake.glob(pattern) if path.is_file()}

    def data_folders(self):
        """Return the paths of all the lake's data folders, committed or not."""
        return sorted(self.lake.glob("data/*/*/*/*"))

    def shards(self):
        """Return the paths of the lake's shard files under `data/`."""
        return self.files("data/**/c.*")

    def age(self, days):
        """Set the modification time of every file in the lake to `days` days ago."""
        for path in self.files():
            os.utime(path, (time.time() - days * 86400,) * 2)
