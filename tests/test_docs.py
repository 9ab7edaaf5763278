"""The examples of the manual run as printed, on the demo's lake."""

import re
import shlex
from pathlib import Path

import dask
import matplotlib.pyplot as plt
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    *(
        f"docs/{n}.md"
        for n in (
            "tutorial",
            "ingest",
            "jobs",
            "catalogs",
            "rockstar",
            "trees",
            "cutouts",
            "clusters",
            "training-sets",
            "gas",
            "conventions",
            "spectra",
            "maps",
            "published",
            "statistics",
            "ensembles",
            "writing-a-statistic",
            "upkeep",
        )
    ),
]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.fixture
def beside_the_demo(demo_folder, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(demo_folder)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usefixtures("beside_the_demo")
def test_python_examples_run_without_a_warning(page, recwarn, capfd):
    names = {"__name__": "__main__"}
    for code in examples(page, "python"):
        exec(compile(code, page, "exec"), names)
    results = dask.compute(*(v for v in names.values() if isinstance(v, xr.DataArray | xr.Dataset)))
    assert results
    for result in results:
        arrays = result.values() if isinstance(result, xr.Dataset) else [result]
        assert all(array.notnull().any() for array in arrays)
    assert ([str(w.message) for w in recwarn], capfd.readouterr().err) == ([], "")


def test_examples_that_need_a_cluster_compile_and_use_names_that_exist():
    blocks = examples("docs/deploy.md", "python")
    assert [compile(code, "docs/deploy.md", "exec") for code in blocks]
    assert all(hasattr(cl, name) for name in re.findall(r"\bcl\.(\w+)", "".join(blocks)))


@pytest.mark.parametrize("page", PAGES)
def test_shell_examples_use_options_that_exist(page):
    lines = (line for block in examples(page, "sh") for line in block.splitlines())
    for line in (line for line in lines if line.startswith("camels-lake ")):
        _, name, *words = shlex.split(line, comments=True)
        assert main.commands[name].make_context(name, words).params


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md")))]
)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []
