"""Laying out a table as lines of text."""

from collections.abc import Iterable


def aligned_table(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as lines with their columns aligned on the right, and six digits of each float.

    None is shown as NULL. Rows of only empty text are left out.
    """
    lines = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines if any(line))


def _cell(value: object) -> str:
    """Return the text of one cell."""
    if value is None:
        return "NULL"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
