"""Links each public name that a page or a docstring quotes, such as `cl.stats.maps` or `Lake.sel`.

Docstrings then need no Sphinx markup, and read well in `help()` too.
"""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

# A name under `cl`, or a class with or without a member. A bare `maps` could mean many things.
QUALIFIED_NAME = re.compile(r"cl\.(?P<exported>[\w.]+)|(?P<of_class>[A-Z][a-z]\w*(\.\w+)?)")


def _link_names(app: Sphinx, doctree: nodes.document) -> None:
    for literal in list(doctree.findall(nodes.literal)):
        name = QUALIFIED_NAME.fullmatch(literal.astext())
        if not name or isinstance(literal.parent, addnodes.pending_xref | nodes.reference):
            continue
        link = addnodes.pending_xref(
            refdomain="py",
            reftype="obj",
            refdoc=app.env.docname,
            reftarget=name["of_class"] or f"camels_lake.{name['exported']}",
        )
        if name["of_class"]:
            link["refspecific"] = True  # look for it in every module
        literal.replace_self(link)
        link.append(literal)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", _link_names)
    return {"parallel_read_safe": True}
