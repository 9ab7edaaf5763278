"""The spectra and PDFs of a box's own maps and grids, as statistics that are cached and kept."""

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.stats import field_pdf, field_spectrum
from tests.helpers.handmade_meshes import spectra
from tests.helpers.small_lakes import particle_reads

pytestmark = pytest.mark.slow

CIC = {"pixels": 6, "kernel": "cic"}
EDGES = np.geomspace(1e9, 1e14, 6)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, products = tmp_path_factory.mktemp("fields"), ["snapshot", "cmd", "cmd_grids"]
    box = {"runs": ["CV_0", "CV_1"], "snapshots": [61, 90], "particles": 8, "box_size": 10}
    cl.synthetic.write_archive(root / "release", products=products, volume="L50n512", **box)
    cl.ingest(root / "release", root / "lake", products=products, volume="L50n512", progress=False)
    return root


@pytest.fixture
def lake(root, tmp_path):
    return cl.open_lake(root / "lake", cache=tmp_path / "cache").sel(snapshot=61)


def test_spectra_are_lazy_right_and_cached(lake):
    with particle_reads() as reads:
        power = lake.apply(field_spectrum, field="Mgas", slabs=2, axis="y", **CIC)
    assert not reads and power.dims == ("run", "axis", "slab", "k")
    maps = lake.maps("Mgas", slabs=2, axis="y", **CIC).Mgas.values
    assert_allclose(power[1, 0], spectra(maps[1, 0], size=10, order=2), rtol=1e-4)
    power = power.compute()
    with particle_reads() as reads:
        again = lake.apply(field_spectrum, field="Mgas", slabs=2, axis="y", **CIC).compute()
    assert not reads and again.equals(power) and cl.is_current(power, lake)
    assert (power.units, power.k.units, power.window) == ("(Mpc/h)^2", "h/Mpc", "cic")


def test_a_grid_has_the_spectra_of_its_particles(lake):
    found = lake.apply(field_spectrum, field="Mgas", cross="Mcdm", ndim=3, **CIC)
    assert_allclose(found, lake.power_spectrum("gas", 6, cross="dm"), rtol=1e-3, atol=1e-4)


def test_pdfs_are_numpys(lake):
    pdf = lake.apply(field_pdf, field="Mtot", slabs=1, bins=EDGES, per_dex=True, **CIC)
    values = lake.maps("Mtot", slabs=1, **CIC).Mtot.values[1, 2, 0]
    assert_allclose(pdf[1, 2, 0], np.histogram(values, EDGES)[0] / values.size)
    assert pdf.any() and pdf.value.units == "(Msun/h)/(cMpc/h)^2"
    assert cl.ensemble.bands(pdf.mean(["axis", "slab"])).dims == ("set", "band", "value")


def test_published_meshes_are_read_without_particles(root):
    box = cl.open_lake(root / "lake", cache=False).sel(run="CV_1", z=0)
    options = {"field": "Mgas", "published": True}
    with particle_reads() as reads:
        of_maps = box.apply(field_spectrum, axis="z", **options).values
        of_grid = box.apply(field_spectrum, ndim=3, **options).values
    assert not reads
    maps, grid = (read("Mgas", published=True).Mgas.values for read in (box.maps, box.grids))
    assert_allclose(of_maps[0], spectra(maps[2], size=10), rtol=1e-4)
    assert_allclose(of_grid, spectra([grid], size=10)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("statistic", "options", "message"),
    [
        (field_spectrum, {"field": ["Mgas", "T"]}, "one name"),
        (field_spectrum, {"ndim": 3, "axis": "z"}, "axis= has no effect"),
        (field_spectrum, {"center": (1, 2, 3), "width": 4}, "region.*periodic=False"),
        (field_spectrum, {"published": True}, "cannot honour kernel"),
        (field_pdf, {"bins": 5}, "needs limits"),
        (field_pdf, {"bins": [8, 11, 14], "ndim": 3}, "like logarithms"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(lake, statistic, options, message):
    with particle_reads() as reads, pytest.raises(cl.UsageError, match=message):
        lake.apply(statistic, **{"field": "Mgas"} | CIC | options)
    assert not reads


def test_a_job_keeps_them_and_the_command_finds_them(root, lake, tmp_path):
    job = f"source = '{root}/release'\nlake = 'kept'\nsnapshot = 61\nsettle_seconds = 0\n"
    job += "products = ['snapshot']\nkeep_particles = false\n"
    job += "[[statistics]]\nname = 'field_spectrum'\nfield = 'Mgas'\n"
    (tmp_path / "job.toml").write_text(job + "pixels = 6\nkernel = 'cic'\n")
    assert not cl.run_job(tmp_path / "job.toml").failed
    words = f"compute field_spectrum {tmp_path}/kept --field Mgas --pixels 6 --kernel cic"
    with particle_reads() as reads:
        done = CliRunner().invoke(main, [*words.split(), "-o", f"{tmp_path}/power.nc"])
    assert done.exit_code == 0 and not reads, done.output
    expected = cl.stats.mesh_spectrum(lake.maps("Mgas", **CIC).Mgas)
    assert_allclose(xr.load_dataarray(tmp_path / "power.nc").squeeze(), expected, rtol=1e-5)


def test_the_advice_for_several_volumes_suits_every_spectrum(tmp_path):
    for volume, size in {"L25n256": 25, "L50n512": 50}.items():
        box = {"runs": "CV_0", "snapshots": 61, "particles": 6, "products": ["snapshot"]}
        cl.synthetic.write_archive(tmp_path / "release", volume=volume, box_size=size, **box)
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    lake = cl.open_lake(tmp_path / "lake", volume=["L25n256", "L50n512"], cache=False)
    for query, units in [
        (lambda part: part.suppression(mesh=12), "1"),
        (lambda part: part.apply(field_spectrum, field="Mtot", pixels=12, slabs=1), "(Mpc/h)^2"),
    ]:
        with pytest.raises(cl.UsageError, match=r"same query of each part of lake\.split"):
            query(lake)
        joined = cl.ensemble.rebin([query(part) for part in lake.split()], bins=2)
        assert joined.units == units and joined.sizes["volume"] == 2 and joined.notnull().all()
