"""`camels-lake demo`."""

import subprocess
import sys

import matplotlib.image
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import demo, main


@pytest.mark.parametrize("name", ["spectra.png", "maps.png"])
@pytest.mark.slow
def test_it_saves_pictures_with_colour_in_them(demo_folder, name):
    pixels = matplotlib.image.imread(demo_folder / name)
    assert (pixels[..., 0] != pixels[..., 2]).mean() > 0.02


@pytest.mark.parametrize("draw", [demo._draw_spectra, demo._draw_maps])
def test_its_pictures_say_that_they_are_synthetic(demo_folder, draw):
    figure = draw(cl.open_lake(demo_folder / "lake").sel(z=0))
    assert "Synthetic" in figure.get_suptitle()


def test_a_folder_that_cannot_be_made_gives_one_message(tmp_path):
    (tmp_path / "file").touch()
    done = CliRunner().invoke(main, ["demo", str(tmp_path / "file/demo")], catch_exceptions=False)
    assert done.exit_code == 1
    assert "Cannot write" in done.output


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from camels_lake.cli import main\n"
        "for name in main.commands: main([name, '--help'], standalone_mode=False)\n"
        "sys.exit(sorted({'numpy', 'dask', 'matplotlib'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
