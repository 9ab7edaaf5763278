"""Descriptions of the parameters that several public functions share, each written once.

Each module of this package holds the entries for one topic, as constants.
"""

import re
import textwrap
from importlib import import_module
from typing import TypeVar

Documented = TypeVar("Documented")

_PLACEHOLDER = re.compile(r"^( *)\{([a-z_]+)\.([A-Z_0-9]+)\}$", re.MULTILINE)


def fill_docstring(target: Documented) -> Documented:
    """Replace each line such as `{sweeps.MISSING}` in a docstring by that module's constant.

    This decorator changes the docstring of `target` in place, and returns `target`.
    """

    def entry(placeholder: re.Match[str]) -> str:
        """Return the text of the constant that a placeholder names, indented as its line was."""
        indent, topic, name = placeholder.groups()
        text = getattr(import_module(f"{__name__}.{topic}"), name)
        return textwrap.indent(textwrap.dedent(text).strip("\n"), indent)

    if target.__doc__:  # `python -OO` removes docstrings
        target.__doc__ = _PLACEHOLDER.sub(entry, target.__doc__)
    return target
