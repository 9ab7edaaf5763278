"""Sizes at and past their limits. Those that could exhaust a machine run under a cap."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake import limits
from camels_lake.cli import main
from camels_lake.learn.sets.graphs import GraphsSet
from tests.helpers import handmade_snapshots, reference_statistics
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.paths import ROOT
from tests.helpers.small_lakes import (
    VOLUME,
    dark_matter,
    ingest_and_open,
    particle_reads,
    single_box_lake,
    write_run,
)

CAPPED = """
import itertools, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

import click
import numpy as np
import camels_lake as cl
from camels_lake.cli import main

lake, S = cl.open_lake("lake", cache=False).sel(snapshot=61), cl.stats
one, many, endless = lake.sel(run="CV_0"), range(10**30), itertools.count()
vast = np.broadcast_to(1, 10**12)


def shell(words):
    main(words.split(), standalone_mode=False)


for line in sys.stdin:
    try:
        eval(line)
        print("accepted")
    except (cl.LakeError, click.ClickException) as error:
        assert len(str(error)) < 2500
        print(type(error.__cause__ if type(error) is click.ClickException else error).__name__)
"""
REFUSED = """
lake.sel(snapshot=many)
lake.sel(snapshot=endless)
lake.sel(snapshot=10**30)
lake.sel(z=vast)
lake.sel(Omega0=many)
lake.sel(run=["CV_0"] * 2000, snapshot=[61] * 2000)
lake.power_spectrum(mesh=10**9)
lake.power_spectrum(["gas"] * 10**6)
lake.power_spectrum(weight="Masses*" * 10**6 + "Masses")
lake.power_spectrum("x" * 10**7)
lake.maps("Mgas", pixels=10**9)
lake.maps("Mgas", center=many)
lake.maps("Mgas", center=(1, 1, 1), width=1e-300)
lake.maps("Mgas", center=(1, 1, 1), width=10**400)
lake.catalog("halos", where="GroupMass > " + "1+" * 10**6 + "1")
lake.catalog("halos", where="-" * 1900 + "GroupMass > 0")
lake.catalog("halos", where="(" * 900 + "GroupMass > 0" + ")" * 900)
lake.catalog("halos", where="GroupMass > " + "9" * 400)
lake.catalog("halos", itertools.repeat("GroupMass"))
lake.apply(S.mass_function, bins=many)
lake.apply(S.stamps, fields="Mgas", rotation=many)
lake.apply(S.profiles, fields="density", center="position", scale=1e-300)
lake.apply(S.mass_growth, z=many)
one.particles("gas", halo=many)
one.box().cutouts("gas", center=many, radius=1)
cl.synthetic.write_archive("made", snapshots=many)
cl.synthetic.write_archive("made", particles=10**5)
cl.synthetic.write_archive("made", pieces=10**9)
cl.synthetic.write_archive("made", box_size=1e300)
shell("spectra lake --mesh 1000000000")
shell("maps lake --pixels 1000000000")
shell("export lake made --grids --pixels 100000")
shell("catalog lake --top 99999999999999999999 --by GroupMass")
shell("demo made --particles 100000")
"""
TOO_LARGE_HERE = """
lake.power_spectrum(mesh=2048, interlaced=True, cross="gas").compute()
lake.maps("Mgas", 16384, 4096).compute()
lake.grids("Mgas", 2048).compute()
lake.apply(S.stamps, fields="Mgas", pixels=4096, width=1, kernel="cic")
cl.synthetic.write_archive("made", particles=1024)
shell("maps lake --pixels 16384 -o made/maps.zarr --no-cache")
"""
ACCEPTED = """
lake.sel(snapshot=slice(0, 10**30), run=slice("CV_0", "CV_" + "9" * 30))
lake.catalog("halos", [], "GroupMass > 9**9**9**9" + " " * 1978, top=10**9, by="GroupMass")
shell("catalog lake --snapshot 0:999999999999999999999 --fields GroupMass -o halos.csv")
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    write_run(root, handmade_snapshots.random_particles(gas=40, dm=40))
    write_catalog(product_folder(root / "release", "FOF_Subfind", volume=VOLUME), random_halos())
    return root


@pytest.fixture(scope="module")
def lake(root):
    return ingest_and_open(root, "mass")


def test_the_page_states_every_limit_and_no_other():
    page = (ROOT / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) \| ([\d,]+) \|", page, re.MULTILINE)
    stated = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert rows == [(what, f"{least:,}", f"{most:,}") for what, most, least in stated]


def test_every_stated_limit_is_applied_somewhere():
    files = set(Path(cl.__file__).parent.rglob("*.py")) - {Path(limits.__file__)}
    code = "".join(path.read_text() for path in files)
    uses = re.findall(r"\blimits\.(\w+)|limits import (.+)", code)
    used = set(re.findall(r"\w+", " ".join(map(" ".join, uses))))
    assert {n for n, value in vars(limits).items() if isinstance(value, limits.Limit)} <= used


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.usefixtures("lake")
@pytest.mark.slow
def test_huge_sizes_are_refused_under_a_cap_on_memory_and_time(root):
    groups = {"UsageError": REFUSED, "ResourceError": TOO_LARGE_HERE, "accepted": ACCEPTED}
    expected = {line: end for end, text in groups.items() for line in text.strip().splitlines()}
    # Each thread reserves address space, so the cap holds for few.
    few = dict.fromkeys(["CAMELS_LAKE_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1")
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", CAPPED],
        input="\n".join(expected),
        cwd=root,
        env=os.environ | few,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    ends = [line for line in done.stdout.splitlines() if line.isalpha()]
    assert dict(zip(expected, ends, strict=True)) == expected
    assert not (root / "made").exists()


CALLS = {
    "mesh": (limits.MESH, lambda lake, n: lake.power_spectrum(mesh=n)),
    "pixels": (limits.MAP_PIXELS, lambda lake, n: lake.maps("Mgas", pixels=n)),
    "slabs": (limits.SLABS, lambda lake, n: lake.maps("Mgas", slabs=n)),
    "voxels": (limits.GRID_PIXELS, lambda lake, n: lake.grids("Mgas", pixels=n)),
    "stamp": (limits.STAMP_PIXELS, lambda lake, n: stamps_of_no_halo(lake, n)),
    "bins": (limits.BINS, lambda lake, n: lake.apply(cl.stats.mass_function, bins=n)),
    "rank": (limits.NEIGHBOURS, lambda lake, n: lake.apply(cl.stats.galaxy_overdensity, rank=n)),
    "k": (limits.NEIGHBOURS, lambda lake, n: lake.apply(cl.stats.nearest_neighbours, k=n)),
    "queries": (limits.QUERIES, lambda lake, n: lake.apply(cl.stats.nearest_neighbours, queries=n)),
    "top": (limits.TOP, lambda lake, n: lake.catalog("halos", [], top=n, by="GroupMass")),
}


def stamps_of_no_halo(lake, pixels):
    return lake.apply(cl.stats.stamps, fields="Mgas", pixels=pixels, where="id < 0")


@pytest.mark.parametrize("name", CALLS)
def test_a_count_is_taken_to_its_limit_and_anything_else_is_refused_at_the_call(lake, name):
    (_, most, least), call = CALLS[name]
    with particle_reads() as reads:
        for count in (least, np.int32(64 if name == "mesh" else most)):  # its bins take seconds
            call(lake, count)
        for wrong in (least - 1, most + 1, -1, np.nan, np.inf, True, 8.0, "8"):
            with pytest.raises(cl.UsageError, match=f"from {least} to {most:,}"):
                call(lake, wrong)
    assert not reads


@pytest.mark.parametrize("word", ["snapshot", "z", "Omega0"])
def test_nan_ends_no_slice(lake, word):
    with pytest.raises(cl.UsageError, match="slice of two numbers"):
        lake.sel(**{word: slice(0, np.nan)})


@pytest.mark.parametrize(
    "words",
    [
        "--run CV_0:CV_9 --run CV_20",
        "--run CV_20,CV_0:CV_9",
        "--parameter Omega0=0.1:0.2 --parameter Omega0=0.3:0.4",
    ],
)
def test_no_part_of_a_selection_is_lost_on_the_command_line(root, lake, words):
    result = CliRunner().invoke(main, ["status", str(root / "lake"), *words.split()])
    assert result.exit_code == 2 and "A:B" in result.output


@pytest.mark.parametrize(("dims", "limit"), [(2, limits.PIXEL_ZOOM), (3, limits.VOXEL_ZOOM)])
def test_the_finest_pixels_hold_the_density_at_their_place(tmp_path, dims, limit):
    positions = np.random.default_rng(0).uniform(0, 25, (12**3, 3))
    lake, center = single_box_lake(tmp_path, dark_matter(1000 * positions)), np.array([3, 7, 11])
    radii = reference_statistics.radii(positions, box=25)
    chords = radii**2 - (((positions - center + 12.5) % 25 - 12.5)[:, :dims] ** 2).sum(axis=1)
    lengths = 2 * np.sqrt(chords.clip(0)) if dims == 2 else chords > 0
    expected = lengths @ (1e10 * handmade_snapshots.DM_MASS / (4 / 3 * np.pi * radii**3))
    zoom = partial(lake.maps, slabs=1, axis="z", depth=25) if dims == 2 else lake.grids
    finest = 4 * 25 / 12 / limit.most
    found = zoom("Mtot", 4, center=center, width=1.01 * finest).Mtot
    np.testing.assert_allclose(found, expected, rtol=0.02)
    with pytest.raises(cl.UsageError, match="mean spacing"):
        zoom("Mtot", 4, center=center, width=0.99 * finest)


def test_a_graph_of_too_many_edges_is_refused_before_they_are_listed():
    positions = np.random.default_rng(0).uniform(0, 0.1, (11_000, 3))
    box = {"run": "CV_0", "nodes": len(positions), "first_node": 0, "box_size": 50.0}
    columns = {name: np.array([value]) for name, value in box.items()}
    graphs = GraphsSet(None, None, {}, {}, columns, {"positions": positions})
    assert graphs.with_linking_length(0.05).linking_length == 0.05
    with pytest.raises(cl.UsageError, match="CV_0 would have 121,000,000 edges"):
        graphs.with_linking_length(24)
