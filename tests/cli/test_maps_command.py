"""`camels-lake maps`."""

import inspect

import matplotlib.image
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.export import files

ZARR = {"engine": "zarr", "consolidated": False}


@pytest.fixture
def lake(demo_folder):
    return cl.open_lake(demo_folder / "lake").sel(z=0)


@pytest.fixture
def maps(demo_folder, tmp_path, monkeypatch):
    """Runs the command in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    start = ["maps", str(demo_folder / "lake"), "--z", "0"]
    return lambda words: CliRunner().invoke(main, start + words.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "statistic"), [("maps", "maps"), ("spectra", "power_spectrum")]
)
def test_every_option_of_the_statistic_has_a_flag(command, statistic):
    options = set(inspect.signature(getattr(cl.stats, statistic)).parameters) - {"box"}
    assert options <= {option.name for option in main.commands[command].params}


@pytest.mark.parametrize(("name", "opening"), [("m.nc", {}), ("m.zarr", ZARR)])
def test_netcdf_and_zarr_hold_what_python_gives(maps, lake, name, opening):
    done = maps(f"--set SB35 --fields Mstar,T --no-wind -o {name}")
    assert done.output == f"Saved maps (SB35: 4) to {name}.\n"
    expected = lake.sel(set="SB35").maps(["Mstar", "T"], wind=False).compute()
    xr.testing.assert_identical(xr.load_dataset(name, **opening), expected)


def test_a_region_of_a_particle_field(maps, lake):
    maps(
        "--run SB35_1 --fields Speed --species dm --weight Masses --kernel cic --pixels 4 "
        "--slabs 2 --slab 1 --axis y,x --center -1,2,3 --width 20 --depth 10"
    )
    options = {"axis": ["y", "x"], "center": (-1, 2, 3), "width": 20, "depth": 10}
    one = lake.sel(run="SB35_1")
    expected = one.maps("Speed", 4, 2, "cic", species="dm", weight="Masses", **options)
    xr.testing.assert_equal(xr.load_dataset("maps.nc"), expected.sel(slab=[1]).compute())


@pytest.mark.slow
def test_a_worker_process_writes_every_format(lake, tmp_path):
    lazy = lake.sel(set="SB35").maps(["Mgas", "T"])
    expected = lazy.compute()
    with cl.cluster(workers=1, memory="2GB"):
        for name in ("m.nc", "m.zarr"):
            files.save_xarray(lazy, tmp_path / name, overwrite=False)
        path, *_ = cl.export_cmd(lake.sel(set="SB35"), tmp_path, "T")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "m.nc"), expected)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "m.zarr", **ZARR), expected)
    assert path.read_bytes().endswith(expected["T"].values.tobytes())


@pytest.mark.parametrize(("words", "panels"), [("--composite", 1), ("--fields Mtot,T --slab 4", 2)])
def test_a_picture_has_a_panel_for_each_field(maps, words, panels):
    maps(f"--run SB35_0 {words} -o m.png")
    height, width, _ = matplotlib.image.imread("m.png").shape
    assert width // height == panels


def test_a_picture_of_synthetic_data_says_so(maps, monkeypatch):
    saved = []
    monkeypatch.setattr(files, "save_figure", lambda figure, *_: saved.append(figure))
    maps("--run SB35_0 -o m.png")
    assert saved[0].get_suptitle().startswith("Synthetic data, not CAMELS\nSB35_0")


@pytest.mark.parametrize("command", ["spectra", "maps", "export out --fields Mgas"])
def test_the_device_is_passed_on(demo_folder, tmp_path, monkeypatch, command):
    def refuse(*_, **options):
        raise cl.UsageError(f"device: {options.get('device', 'not given')}")

    monkeypatch.chdir(tmp_path)
    for method in ("maps", "power_spectrum"):
        monkeypatch.setattr(cl.Lake, method, refuse)
    name, *rest = command.split()
    words = [name, str(demo_folder / "lake"), *rest]
    assert "device: not given" in CliRunner().invoke(main, words).output
    assert "device: gpu" in CliRunner().invoke(main, [*words, "--device", "gpu"]).output


def test_an_output_is_replaced_only_when_asked(maps):
    maps("--run SB35_0")
    assert "--overwrite" in maps("--run SB35_0 --fields T").output
    assert list(xr.load_dataset("maps.nc")) == ["Mtot"]
    maps("--run SB35_0 --fields T --overwrite")
    assert list(xr.load_dataset("maps.nc")) == ["T"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fields Mgass", "Did you mean 'Mgas'"),
        ("--fields B", "MagneticField"),
        ("--kernel sph", "Did you mean 'sphere'"),
        ("--axis w", "x, y, z"),
        ("--slab 5", "from 0 to 4"),
        ("--center 1,2 --width 5", "center is (x, y, z)"),
        ("--center 1:2 --width 5", "center is (x, y, z)"),
        ("--center 1,2,3 --width 5000", "comoving Mpc/h"),
        ("--workers 0", "from 1 to"),
        ("-o m.npy", "camels-lake export"),
        ("-o m.png", "several along run (16)"),
        ("--run SB35_0 --axis x,y -o m.png", "several along axis (2)"),
        ("--composite", "NAME.png"),
    ],
)
def test_a_mistake_gives_one_message_and_no_file(maps, tmp_path, words, message):
    done = maps(words)
    assert done.exit_code != 0
    assert message in done.output
    assert not list(tmp_path.iterdir())
