"""After any change, every statistic's cached answer equals its uncached one.

A seeded walk makes each kind of change once, in a random order, and asks all statistics on the way.
"""

import importlib
import os
import random
import re
import sys
from contextlib import nullcontext

import dask
import h5py
import hdf5plugin  # noqa: F401  (the twins are compressed with Blosc)
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.reader import BoxReader
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.statistics.call import StatisticCall
from tests.helpers.built_in_statistics import AT_LAST_SNAPSHOT, BUILT_IN, OPTIONS

RUN, OUTPUT, LAST = "SB35_0", 61, 90  # at a = 1, the expansion rate would not depend on Omega0

HELPER = """
OFFSET = {offset}
def shifted(value): return value + OFFSET
"""
USER_MODULE = """
import functools
import camels_lake as cl
import walk_helper

SETTINGS, OTHER = {{"scale": 1.0}}, {{}}

def mass(box, species="gas"):
    return float(box.particles(species, "Masses").Masses.sum())

@functools.lru_cache
def factor():
    return {factor}

def through_global(box): return SETTINGS["scale"] * mass(box)
def through_cache(box): return factor() * box.a
def through_attribute(box): return getattr(walk_helper, "shifted")(box.h)
def through_import(box):
    import walk_helper
    return walk_helper.shifted(box.size)
def with_option(box, power): return box.parameters["sigma8"] ** power
def of_twin(box): return float(box.nbody.particles("dm", "Coordinates").Coordinates.mean())
def of_cosmology(box): return box.cosmology("Omega0")
def of_field(box): return float(box.stream("gas", "Own").total(add, ()))
def add(total, values): total += values.sum(dtype=float)
def of_other_box(box): return mass(OTHER["box"])
def of_other_lake(box): return float(OTHER["lake"].particles("gas", "Own").Own.sum(dtype=float).compute(scheduler="sync"))
"""  # noqa: E501
USER_STATISTICS = re.findall(r"def ((?:through|with|of)_\w+)", USER_MODULE)


class Walk:
    """A run with its twin and every product, a user's modules, and ways to change them."""

    def __init__(self, root):
        self.source, self.lake, self.code = root / "source", root / "lake", root / "code"
        self.numbers = {"offset": 1, "factor": 2, "power": 1, "mesh": 8, "floor": 1, "time": 10**9}
        products = ["snapshot", "subfind", "sublink", "pk", "cmd", "cmd_grids", "sfr"]
        box = {"particles": 8, "box_size": 25, "volume": "L25n256", "pieces": 1, "tracers": False}
        cl.synthetic.write_archive(
            self.source, runs=RUN, snapshots=[OUTPUT, LAST], products=products, **box
        )
        for path in self.source.glob("CMD/**/params_*"):  # which repeat the table
            path.unlink()
        self.code.mkdir()
        self.write_code()
        self.user_module = importlib.import_module("walk_mine")
        self.derive("Density")
        self.ingest()

    def write_code(self):
        """Write the user's two modules with the current numbers."""
        for name, text in (("walk_helper", HELPER), ("walk_mine", USER_MODULE)):
            (self.code / f"{name}.py").write_text(text.format(**self.numbers))
        importlib.invalidate_caches()

    def ingest(self):
        """Ingest the source, and give the user's module the new lake and box to refer to."""
        cl.ingest(self.source, self.lake, volume="L25n256", progress=False)
        one = self.open(False)
        self.user_module.OTHER.update(lake=one.sel(run=RUN), box=one.box())

    def open(self, cache, snapshot=OUTPUT):
        return cl.open_lake(self.lake, cache=cache).sel(snapshot=snapshot)

    def rewrite(self, pattern, change):
        """Apply `change` to the source files that match, date them later, and ingest again."""
        paths = list(self.source.glob(pattern))
        assert paths, pattern
        self.numbers["time"] += 100
        for path in paths:
            change(path)
            os.utime(path, (self.numbers["time"],) * 2)
        self.ingest()

    def scale(self, pattern, datasets, by):
        """Multiply these HDF5 datasets in the source files that match."""

        def change(path):
            with h5py.File(path, "r+") as file:
                for name in datasets:
                    file[name][...] = file[name][...] * by

        self.rewrite(pattern, change)

    def set_header(self, pattern, name, by):
        """Multiply one header attribute in the source files that match."""

        def change(path):
            with h5py.File(path, "r+") as file:
                for group in (file[g] for g in ("Header", "Parameters") if g in file):
                    if name in group.attrs:
                        group.attrs.modify(name, group.attrs[name] * by)

        self.rewrite(pattern, change)

    def scale_text(self, pattern, column):
        """Multiply one column of the text files that match."""

        def change(path):
            values = np.loadtxt(path)
            values[:, column] *= 1.5
            np.savetxt(path, values)

        self.rewrite(pattern, change)

    def correct_table(self):
        """Change sigma8 in the table of parameters."""

        def change(path):
            heading, *rows = (line.split() for line in path.read_text().splitlines())
            for row in rows:
                row[heading.index("sigma8")] = f"{float(row[heading.index('sigma8')]) * 1.1:.5f}"
            path.write_text("".join(" ".join(line) + "\n" for line in [heading, *rows]))

        self.rewrite("Sims/*/*/SB35/CosmoAstroSeed*", change)

    def edit(self, name):
        """Change one constant in the user's modules, and reload them."""
        self.numbers[name] = 10 * self.numbers[name] + 1  # of another length, so Python sees it
        self.write_code()
        importlib.reload(sys.modules["walk_helper"])
        other = self.user_module.OTHER
        importlib.reload(self.user_module).OTHER.update(other)

    def derive(self, field):
        """Define the derived field `Own` as a function of the named field."""
        floor = self.numbers["floor"]
        exec(f"def Own({field}): return {field} ** 0.1 + floor", names := {"floor": floor})
        cl.derived_field(units="1")(names["Own"])
        self.field_globals = names

    def changes(self):
        """Return, by name, a function that makes each kind of change."""
        hydro, twin = (f"Sims/{s}/*/*/*/snapshot_061*" for s in ("IllustrisTNG", "IllustrisTNG_DM"))
        groups = "FOF_Subfind/IllustrisTNG/**/groups_061*.hdf5"
        thermal = ["PartType0/InternalEnergy", "PartType0/NeutralHydrogenAbundance"]
        of_galaxies = [f"Subhalo/Subhalo{n}" for n in ("MassType", "Vmax", "SFR", "BHMass")]
        return {
            "masses": lambda: self.scale(hydro, ["PartType0/Masses"], 1.25),
            "thermal state": lambda: self.scale(hydro, thermal, 0.5),
            "twin": lambda: self.scale(twin, ["PartType1/Coordinates"], 0.999),
            "halos": lambda: self.scale(groups, ["Group/GroupMass", "Group/Group_R_Crit200"], 0.8),
            "galaxies": lambda: self.scale(groups, of_galaxies, 0.7),
            "trees": lambda: self.scale(
                "SubLink/IllustrisTNG/**/*extended*", ["Group_M_Crit200"], 0.9
            ),
            "mass table": lambda: self.set_header(hydro, "MassTable", 1.5),
            "cosmology": lambda: self.set_header("Sims/IllustrisTNG/**/snap*", "Omega0", 1.001),
            "table": self.correct_table,
            "log": lambda: self.scale_text("Sims/IllustrisTNG/**/sfr.txt", 2),
            "spectra": lambda: self.scale_text("Pk/IllustrisTNG/**/Pk_m_*", 1),
            "maps": lambda: self.rewrite(
                "CMD/2D_maps/**/Maps_Mtot*", lambda p: np.save(p, 2 * np.load(p))
            ),
            "grids": lambda: self.rewrite(
                "CMD/3D_grids/**/Grids_Mgas*", lambda p: np.save(p, 2 * np.load(p))
            ),
            "options": lambda: self.numbers.update(power=2, mesh=6),
            "helper module": lambda: self.edit("offset"),
            "cached helper": lambda: self.edit("factor"),
            "global": lambda: self.user_module.SETTINGS.update(scale=3.0),
            "input of a field": lambda: self.derive("Temperature"),
            "global of a field": lambda: self.field_globals.update(floor=5),
        }

    def queries(self):
        """Return, by name, the statistic and the options of every query."""
        stats, mesh = cl.stats, self.numbers["mesh"]
        queries = {name: (getattr(stats, name), OPTIONS.get(name, {})) for name in BUILT_IN}
        moving = {"redshift_space": True, "mesh": mesh}
        queries |= {
            "spectrum of halos": (stats.power_spectrum, moving | {"species": "halos"}),
            "xi of particles": (stats.correlation_function, moving | {"kind": "gas", "mesh": 12}),
            "map of a field": (stats.maps, {"fields": "Own", "weight": "Masses", "pixels": mesh}),
            "rate of the gas": (stats.star_formation_rate_density, {"source": "gas"}),
        }
        for name in USER_STATISTICS:
            options = {"power": self.numbers["power"]} if name == "with_option" else {}
            queries[name] = getattr(self.user_module, name), options | {"needs": "snapshot"}
        return queries

    def stale(self, names=None):
        """Return the queries whose cached answers are not what a plain call gives."""
        queries = {k: v for k, v in self.queries().items() if names is None or k in names}
        lakes = {n: self.open(True, n).sel(run=RUN) for n in (OUTPUT, LAST)}
        at = {name: lakes[LAST if name in AT_LAST_SNAPSHOT else OUTPUT] for name in queries}
        lazy = [at[name].apply(f, version=1, **options) for name, (f, options) in queries.items()]
        stale = []
        for (name, (f, options)), found in zip(queries.items(), dask.compute(*lazy), strict=True):
            box = self.open(False, at[name].box().snapshot).box()
            expected = f(box, **{k: v for k, v in options.items() if k != "needs"})
            if not np.array_equal(numbers_of(found), numbers_of(expected), equal_nan=True):
                stale.append(name)
        return stale


def numbers_of(result):
    """Return all the numbers of a result as one flat array."""
    arrays = (
        [result[name] for name in sorted(result)] if isinstance(result, xr.Dataset) else [result]
    )
    return np.concatenate([np.ravel(array).astype(float) for array in arrays])


@pytest.fixture
def walk(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield Walk(tmp_path)
    for name in ("walk_mine", "walk_helper"):
        del sys.modules[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "where", "stride"),
    [(0, "threads", 1), pytest.param(1, "cluster", 3, marks=pytest.mark.server)],
)
def test_no_change_leaves_a_stale_answer(walk, seed, where, stride):
    changes = list(walk.changes().items())
    random.Random(seed).shuffle(changes)
    with cl.cluster(workers=1, threads=2) if where == "cluster" else nullcontext():
        assert len(walk.queries()) == len(BUILT_IN) + 4 + 10 and not walk.stale()
        for start in range(0, len(changes), stride):
            for _, change in (step := changes[start : start + stride]):
                change()
            assert not walk.stale(), f"after a change of {[name for name, _ in step]}"


@pytest.mark.parametrize(
    ("forgotten", "change", "victim"),
    [
        ("cosmology/Omega0", "cosmology", "spectrum of halos"),
        ("PartType0/InternalEnergy", "thermal state", "igm_temperature"),
        ("subfind/Group/Group_R_Crit200", "halos", "compton_y"),
        ("parameters/sigma8", "table", "relation"),
        ("derived/Own", "input of a field", "map of a field"),
    ],
)
@pytest.mark.slow
def test_the_walk_notices_a_dependency_that_is_not_recorded(
    walk, monkeypatch, forgotten, change, victim
):
    record = BoxReader.record_dependency
    monkeypatch.setattr(
        BoxReader, "record_dependency", lambda s, name: name == forgotten or record(s, name)
    )
    assert not walk.stale([victim])
    walk.changes()[change]()
    assert walk.stale([victim]) == [victim]


def test_a_change_recomputes_only_what_read_it(walk):
    def cached():
        lake = walk.open(True)
        names = "power_spectrum", "phase_diagram", "halo_mass_function", "match_halos"
        keys = {name: getattr(cl.stats, name).with_version(1) for name in names}
        calls = {
            n: StatisticCall.of(f.bind(f.complete_options(), None), lake._cache)
            for n, f in keys.items()
        }
        return [name for name, call in calls.items() if not parts_to_compute(call, lake.box())]

    walk.stale()
    assert len(cached()) == 4
    walk.changes()["thermal state"]()
    assert cached() == ["power_spectrum", "halo_mass_function", "match_halos"]
    walk.changes()["halos"]()
    walk.changes()["twin"]()
    assert cached() == ["power_spectrum"]
