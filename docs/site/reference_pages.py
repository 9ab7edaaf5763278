"""The directive `public-names`, which documents all that a module exports."""

import inspect
import re
from importlib import import_module
from typing import Any

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.ext.autodoc import mock
from sphinx.util.docutils import SphinxDirective

import camels_lake


class PublicNames(SphinxDirective):
    """`automodule` would take a statistic for data, since it is an object that wraps a function."""

    required_arguments = 1

    def run(self) -> list[Node]:
        with mock(self.config.autodoc_mock_imports):
            module = import_module(self.arguments[0])
            members = {name: getattr(module, name) for name in module.__all__}
        if module is not camels_lake:  # whose page has `Box`
            members.pop("Box", None)
        kinds = {"function": [], "class": [], "exception": []}
        for name, member in sorted(members.items()):
            if inspect.isclass(member):
                kinds["exception" if issubclass(member, Exception) else "class"].append(name)
            elif callable(member):
                kinds["function"].append(name)
        options = {"function": "", "class": ":members:", "exception": ":show-inheritance:"}
        entries = (
            f".. auto{kind}:: {module.__name__}.{name}\n   {options[kind]}\n"
            for kind, names in kinds.items()
            for name in names
        )
        return self.parse_text_to_nodes("\n".join(entries))


def _short_numbers(*event: Any) -> tuple[str, str] | None:
    """Masses read better as 1e+14 than with all their zeros."""
    *_, signature, returned = event
    if not signature:
        return None
    return re.sub(r"\b[1-9]0{6,}\.0\b", lambda zeros: f"{float(zeros[0]):g}", signature), returned


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("public-names", PublicNames)
    app.connect("autodoc-process-signature", _short_numbers)
    return {"parallel_read_safe": True}
