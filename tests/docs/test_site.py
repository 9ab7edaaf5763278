"""The site builds strictly and holds the whole public surface, and links work in the repository."""

import inspect
import re
import subprocess
import sys
import typing
from importlib import import_module

import pytest
from examples import PAGES, ROOT
from sphinx.ext.autodoc import mock
from sphinx.util.inventory import InventoryFile

import camels_lake as cl
from camels_lake.cli import main

pytestmark = pytest.mark.xdist_group("site")
# Only `apply` looks into one; a reader calls it like the function that it wraps.
OPAQUE = {"Statistic"}


def hidden(name, member):
    return name.startswith("_") or ":meta private:" in (inspect.getdoc(member) or "")


def members(kind):
    """The methods and properties that we wrote."""
    return {
        name: getattr(member, "fget", None) or getattr(member, "func", None) or getattr(kind, name)
        for name, member in vars(kind).items()
        if (inspect.isroutine(member) or isinstance(member, property)) and not hidden(name, member)
    }


def returned_classes(annotation):
    for part in typing.get_args(annotation):
        yield from returned_classes(part)
    ours = inspect.isclass(annotation) and annotation.__module__.startswith("camels_lake")
    if ours and annotation.__name__ not in OPAQUE:
        yield annotation


def public_surface():
    """By dotted name: all that is exported, the classes that it returns, and their members."""
    found, waiting = {}, [("camels_lake", cl)]
    while waiting:
        name, thing = waiting.pop(0)
        if inspect.isclass(thing) and thing in found.values():
            continue
        found[name] = thing
        if inspect.ismodule(thing):
            exported = [(f"{name}.{each}", getattr(thing, each)) for each in thing.__all__]
            waiting[:0] = [(n, v) for n, v in exported if callable(v) or inspect.ismodule(v)]
        elif inspect.isclass(thing):
            waiting += [(f"{name}.{each}", member) for each, member in members(thing).items()]
        else:
            kinds = returned_classes(inspect.signature(thing).return_annotation)
            waiting += [(f"{kind.__module__}.{kind.__name__}", kind) for kind in kinds]
    return {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}


@pytest.fixture(scope="module")
def surface():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "docs")
        with mock(import_module("conf").autodoc_mock_imports):
            return public_surface()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "sphinx", "-qW", ROOT / "docs", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder


def test_every_public_name_has_a_docstring(surface):
    assert {"camels_lake.Lake.sel", "camels_lake.learn.Model.test"} <= surface.keys()
    made_up = re.compile(r"\w+\(.*\)")  # what a dataclass or a named tuple writes for itself
    docs = {name: inspect.getdoc(thing) for name, thing in surface.items()}
    assert [name for name, doc in docs.items() if not doc or made_up.fullmatch(doc)] == []


def test_every_public_name_is_in_the_reference(surface, site):
    inventory = InventoryFile.loads((site / "objects.inv").read_bytes(), uri="").data
    listed = {name for kind, names in inventory.items() if kind[:3] == "py:" for name in names}
    assert sorted(surface.keys() - listed) == []


def test_every_command_and_option_is_in_the_reference(site):
    page = (site / "reference/commands.html").read_text()
    for name, command in main.commands.items():
        assert command.help
        for option in (each for each in command.params if each.param_type_name == "option"):
            assert option.help, f"{name} {option.opts}"
            assert re.search(
                f'id="cmdoption-camels-lake-{name}-+{option.opts[0].strip("-")}"', page
            )


def test_the_site_loads_nothing_from_elsewhere(site):
    loaded = re.compile(r"<(?:script|link|img)\b[^>]*\b(?:src|href)=\"(https?:[^\"]*)")
    assert [url for page in site.rglob("*.html") for url in loaded.findall(page.read_text())] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_running_text_and_their_options_exist(page):
    for name, words in re.findall(r"`camels-lake ([a-z]+)([^`]*)`", (ROOT / page).read_text()):
        options = (each.opts + each.secondary_opts for each in main.commands[name].params)
        assert set(re.findall(r"--[\w-]+", words)) <= {"--help"}.union(*options)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (path for path in ROOT.glob("docs/*.md") if path.read_text().startswith("# "))
    assert [path.name for path in pages if f"(docs/{path.name})" not in readme] == []
