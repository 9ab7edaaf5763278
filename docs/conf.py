"""Sphinx's settings. `make docs` builds the site in build/docs."""

import logging
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("site")))
# The theme turns on all logging, and Matplotlib would then announce its first search for fonts.
logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)

project = "camels_lake"
release = installed_version("camels-lake")

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_click",
    "cross_references",
    "linked_images",
    "reference_pages",
    "root_pages",
]
myst_heading_anchors = 3
smartquotes = False  # which would make a dash of `--`, and curl the quotes of values
default_role = "literal"  # docstrings quote code as Markdown does

napoleon_use_ivar = True  # or the fields of a named tuple would be listed twice
autodoc_member_order = "bysource"
autodoc_mock_imports = [
    *("gpytorch", "optuna", "pytorch_lightning", "safetensors"),
    *("sklearn", "torch", "torch_geometric", "zuko"),
]
maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
