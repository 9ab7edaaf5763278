"""The site builds strictly and holds the whole public surface, and links work in the repository."""

import inspect
import re
import subprocess
import sys

import pytest
from sphinx.util.inventory import InventoryFile

import camels_lake as cl
from camels_lake.cli import main
from tests.helpers.manual_examples import PAGES, ROOT
from tests.helpers.public_names import public_names

pytestmark = pytest.mark.xdist_group("site")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "sphinx", "-qW", ROOT / "docs", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder


def test_every_public_name_is_in_the_reference(site):
    inventory = InventoryFile.loads((site / "objects.inv").read_bytes(), uri="").data
    listed = {name for kind, names in inventory.items() if kind[:3] == "py:" for name in names}
    assert sorted(public_names().keys() - listed) == []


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


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "contents.md"
    pages = (path for path in ROOT.glob("docs/*.md") if path.read_text().startswith("# "))
    unlisted = [path for path in pages if f"({path.name})" not in contents.read_text()]
    assert unlisted == [contents]


def test_a_public_name_in_a_docstring_is_a_link(site):
    page = (site / "reference/package.html").read_text()
    assert re.search(r'href="stats.html#camels_lake.stats.maps"[^>]*><code', page)
    assert re.search(r'href="#camels_lake.Lake.apply"[^>]*><code', page)


def test_every_cross_reference_has_a_target():
    texts = [inspect.getdoc(thing) for thing in public_names().values()]
    texts += [(ROOT / page).read_text() for page in PAGES if page != "CHANGELOG.md"]
    mentioned = {name for text in texts for name in re.findall(r"`cl\.([\w.]+)`", text)}
    modules = {name for name in cl.__all__ if inspect.ismodule(getattr(cl, name))}
    known = {name.removeprefix("camels_lake.") for name in public_names()} | {"box.Box"}
    constants = {f"box.{name}" for name in cl.box.__all__}
    assert sorted(mentioned - known - modules - constants) == []


def test_the_pictures_of_the_gallery_link_to_their_full_size(site):
    pictures = re.findall(
        r'(?:<a [^>]*href="([^"]*)"[^>]*>)?<img [^>]*src="(_images/[^"]*)"',
        (site / "gallery.html").read_text(),
    )
    assert len(pictures) == len(list(ROOT.glob("queries/*.py")))
    assert all(link == picture for link, picture in pictures)
