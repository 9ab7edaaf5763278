"""The manual's examples that need PyTorch run as printed, and its listed defaults are right."""

import re

import msgspec
import pytest

import camels_lake as cl
from camels_lake.learn.baselines.settings import MODELS
from tests.helpers.manual_examples import ROOT, follow, pages_that_need, runnable

PAGE = "docs/learning.md"
SUBSTITUTIONS = {
    # The synthetic archive has one Sobol set, which stands for both.
    "SB35,SB28": "SB35",
    "SB28": "SB35",
    # As printed, these train for long.
    "--search 100": "--search 1 -s epochs=1",
    "learn profiles lake/": "learn profiles lake/ -s epochs=1 -s emulator_epochs=1 -s draws=100",
}


def write_release(folder):
    """Write a small synthetic release with the two volumes that the page's examples name."""
    for volume, size, particles, published in [
        ("L50n512", 50, 16, ["pk", "cmd"]),
        ("L25n256", 25, 8, ["pk"]),
    ]:
        cl.synthetic.write_archive(
            folder,
            runs=[f"SB35_{number}" for number in range(12)],
            volume=volume,
            box_size=size,
            particles=particles,
            products=["snapshot", "subfind", *published],
            pieces=1,
            twins=False,
            tracers=False,
        )


@pytest.mark.parametrize("page", pages_that_need("torch"))
def test_the_examples_run(page, tmp_path):
    if page == PAGE:
        write_release(release := tmp_path / "CAMELS")
        cl.ingest(release, tmp_path / "lake", products=["snapshot", "subfind"])
    follow(
        runnable(page, "torch"),
        tmp_path,
        instead=SUBSTITUTIONS,
        environment={"OMP_NUM_THREADS": "1"},
        chatter=r"Trial \d+ of|.*validation loss",
    )


def test_the_table_of_settings_has_the_defaults():
    table = re.search(r"^\| Setting .*?\n\n", (ROOT / PAGE).read_text(), re.S | re.M)
    head, _, *rows = (line.split("|")[1:-1] for line in table[0].strip().splitlines())
    settings_classes = {
        name: settings_class
        for models in MODELS.values()
        for name, settings_class in models.items()
    }
    for column, model in enumerate(head[2:], 2):
        defaults = msgspec.structs.asdict(settings_classes[model.strip()]())
        for row in rows:
            listed = [float(text) for text in row[column].split(",") if text.strip()]
            names = re.findall(r"\w+", row[0])
            assert listed == [defaults[word] for word in names if word in defaults]
