"""Every public docstring passes numpydoc's validation, and its examples run.

The examples of the loaders and baselines need PyTorch, and have the marker `torch`. They are
skipped here, and run by `.learn/bin/pytest tests/docs/test_reference.py -m torch`.
"""

import doctest
import inspect
import re
import shutil
from os import link

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import validate

import camels_lake as cl
from tests.helpers.public_names import HAS_TORCH, public_names

# The checks of numpydoc that ask for another style than ours.
OTHER_STYLES = {
    "GL01",  # the summary starts on the line after the quotes
    "ES01",  # there is an extended summary
    "SA01",  # there is a section See Also
    "PR04",  # types are repeated from the signature
}
NEEDS_TORCH = re.compile(r"camels_lake\.learn\.(baselines|loaders|scores)\b")


def is_property(name):
    owner, _, member = name.rpartition(".")
    found = inspect.getattr_static(public_names().get(owner), member, None)
    return inspect.isdatadescriptor(found) or type(found).__name__ == "cached_property"


def faults_of(thing):
    """Return what numpydoc finds wrong with an object's docstring."""
    docstring = get_doc_object(thing)
    ignored = set(OTHER_STYLES)
    if inspect.isclass(thing) and not docstring["Parameters"]:
        ignored.add("PR01")  # users never construct it
    errors = validate(docstring)["errors"]
    return [f"{code} {message}" for code, message in errors if code not in ignored]


CALLABLES = [name for name in public_names() if not is_property(name)]


def with_marks(name):
    if not NEEDS_TORCH.match(public_names()[name].__module__):
        return name
    skip = pytest.mark.skipif(not HAS_TORCH, reason="needs PyTorch")
    return pytest.param(name, marks=[pytest.mark.torch, skip])


@pytest.fixture(scope="session")
def own_demo(once, demo):
    """A copy of the demo, in which the examples share their cached results."""
    return once("reference", lambda folder: shutil.copytree(demo, folder, copy_function=link))


def test_every_public_name_has_a_docstring():
    surface = public_names()
    assert {"camels_lake.Lake.sel", "camels_lake.learn.Model.test"} <= surface.keys()
    generated = re.compile(r"\w+\(.*\)")  # what a dataclass or a named tuple writes for itself
    docs = {name: inspect.getdoc(thing) for name, thing in surface.items()}
    assert [name for name, doc in docs.items() if not doc or generated.fullmatch(doc)] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_passes_validation(name):
    thing = public_names()[name]
    assert faults_of(thing) == []
    assert not re.search(r"^ *\{\w+\.\w+\}$", thing.__doc__, re.M), "it lacks @fill_docstring"


def test_validation_finds_an_undescribed_parameter():
    def area(width):
        """Return the area of a square."""

    assert any(fault.startswith("PR01") for fault in faults_of(area))


@pytest.mark.parametrize("name", [with_marks(name) for name in CALLABLES])
def test_the_examples_run(name, own_demo, release, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(own_demo)
    (tmp_path / "CAMELS").symlink_to(release)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    docstring = inspect.getdoc(public_names()[name])
    names = {"cl": cl, "np": np, "xr": xr, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    outcome = runner.run(test, out=report.append)
    plt.close("all")
    assert not outcome.failed, "".join(report)
    assert outcome.attempted == len(test.examples) > 0
