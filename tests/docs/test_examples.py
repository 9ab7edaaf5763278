"""Every example of the manual runs as printed, and prints no warning."""

import shutil
from os import link

import pytest

import camels_lake as cl
from tests.helpers.manual_examples import (
    PAGES,
    REMOTE,
    ROOT,
    RUN_BY,
    blocks,
    follow,
    pages_that_need,
    runnable,
)
from tests.helpers.web_server import serve_folder

RELEASE_URL = "https://users.flatironinstitute.org/~camels/"
FIRST = ["docs/tutorial.md", "README.md"]  # the first of these makes the demo
TASKS, SUITES = "docs/tasks.md", "docs/suites.md"
# Blocks that are no examples: layouts, output, settings, and the site's directives.
OTHER_LANGUAGES = {"text", "toml", "{toctree}", "{eval-rst}"}


def test_the_first_pages_on_a_machine_that_has_compiled_and_cached_nothing(tmp_path):
    home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")}
    unrepeated = {block.code: block for page in FIRST for block in runnable(page)}
    printed = follow(list(unrepeated.values()), tmp_path, environment=home)
    assert "SB35_0" in printed
    assert list(tmp_path.glob("home/camels_lake/kernels/**/*.nbc"))
    for picture in ("demo/maps.png", "suppression.png", "pk.png", "gas.png", "composite.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if runnable(p) and p not in (*FIRST, TASKS, SUITES)]
)
def test_a_page(page, clone, demo, release):
    chosen = runnable(page)
    assert not any("camels-lake demo" in block.code for block in chosen)
    if any("demo/" in block.code for block in chosen):
        shutil.copytree(demo, clone / "demo", copy_function=link)  # its files never change
    (clone / "CAMELS").symlink_to(release)
    (clone / "output").mkdir()  # a simulation of the reader's own
    for piece in release.glob("Sims/IllustrisTNG/*/CV/CV_0/snapdir_090/*"):
        shutil.copy(piece, clone / "output")
    (clone / "branch").mkdir()
    shutil.copy(next(release.glob("SubLink/IllustrisTNG/**/tree_extended.hdf5")), clone / "branch")
    with serve_folder(release) as server:
        for job in clone.glob("ingest/*.toml"):
            job.write_text(job.read_text().replace(RELEASE_URL, server.url))
            assert not REMOTE.search(job.read_text())
        follow(chosen, clone, instead={RELEASE_URL: server.url})


def test_four_suites_are_drawn_in_five_lines(tmp_path):
    options = {"runs": ["CV_0", "CV_1"], "particles": 12, "pieces": 1}
    options["products"] = ["snapshot", "subfind", "sublink"]
    suites = ["IllustrisTNG", "SIMBA", "Astrid", "Swift-EAGLE"]
    for suite, side in [*((suite, 25) for suite in suites), ("IllustrisTNG", 50)]:
        volume = {25: "L25n256", 50: "L50n512"}[side]
        cl.synthetic.write_archive(
            tmp_path / "release", suite=suite, volume=volume, box_size=side, **options
        )
    first, *others = runnable(SUITES)
    assert len([line for line in first.code.splitlines() if line]) == 5
    legend = "import matplotlib.pyplot as plt\nprint('legend', plt.gca().get_legend().texts)\n"
    with serve_folder(tmp_path / "release") as server:
        chosen = [first._replace(code=first.code + legend), *others]
        printed = follow(chosen, tmp_path, instead={RELEASE_URL: server.url})
    (shown,) = (line for line in printed.splitlines() if line.startswith("legend"))
    assert all(suite in shown for suite in suites)


@pytest.mark.parametrize("page", PAGES)
def test_a_block_is_run_or_says_why_not(page):
    for block in blocks(page):
        where = f"{page}:{block.line}"
        assert block.language in {"python", "sh", *OTHER_LANGUAGES}, f"{where} needs a language"
        assert block.notes.keys() <= {"needs", "append to", "not run"}, where
        assert block.notes.get("needs") in (None, *RUN_BY), where
        if block.language == "python":
            compile(block.code, where, "exec")


@pytest.mark.parametrize(("thing", "tests"), RUN_BY.items())
def test_what_needs_more_is_run_elsewhere(thing, tests):
    assert pages_that_need(thing)
    assert f'pages_that_need("{thing}")' in (ROOT / tests).read_text()


def test_the_tasks_are_run_on_fresh_installations():
    assert any(TASKS in path.read_text() for path in ROOT.glob("tests/release/*.py"))


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import warnings; warnings.warn('old', DeprecationWarning)"),
        ("python", "import logging; logging.getLogger('library').warning('odd')"),
        ("python", "import xarray; nothing = xarray.DataArray([float('nan')])"),
        ("sh", "echo odd >&2"),
        ("sh", "false\ntrue"),
        ("sh", "echo https://example.invalid/"),
    ],
)
def test_a_bad_example_fails(language, code, tmp_path):
    block = blocks("README.md")[0]._replace(language=language, code=code)
    with pytest.raises(AssertionError):
        follow([block], tmp_path)
