"""How a selection describes itself, in a terminal and in a notebook."""

import html
import itertools
from collections.abc import Iterable

import numpy as np

from camels_lake.errors import byte_size
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import released_run_count
from camels_lake.store.stored_products import redshift_of

COLUMNS = ("set", "product", "runs", "snapshots", "z", "boxes", "all fields", "twins", "size")


def _format_ranges(numbers: Iterable[int]) -> str:
    """Such as `0-33, 90`."""
    streaks = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in streak] for _, streak in streaks]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return ", ".join(words if len(words) <= 6 else [*words[:3], "...", *words[-2:]]) or "none"


def coverage_rows(selection: Selection) -> list[tuple[str, ...]]:
    """One row of COLUMNS for each set and each product that it has."""
    sets = np.array([run.set for run in selection.runs])
    held = [product for product in PRODUCTS if product in selection.log.product_rows]
    rows: dict[str, list[tuple[str, ...]]] = {name: [] for name in sets.tolist()}
    for product in held:
        whole = PRODUCTS[product].whole_run
        part = selection.requiring((product,)) if whole else selection
        has, twins = part.grid.has(product), part.twin_grid.has(product)
        a, complete, size = (part.grid.values(product, n) for n in ("a", "complete", "bytes"))
        dropped = part.grid.values(product, "dropped")
        for name in rows:
            mine = sets == name
            present = has[mine]
            if not present.any() and product != held[0]:
                continue
            outputs = present.any(axis=0) | part.named_snapshots
            z = redshift_of(a[mine][present & (not whole)])
            ends = (
                dict.fromkeys(f"{abs(end):.2f}" for end in (z.max(), z.min())) if z.size else ["-"]
            )
            released = released_run_count(selection.suite, selection.volume, name)
            gone = f" ({count:,} dropped)" if (count := dropped[mine].sum()) else ""
            rows[name].append(
                (
                    name,
                    product,
                    f"{mine.sum():,}" + (f" of {released:,}" if released else ""),
                    "all" if whole else _format_ranges(part.grid.snapshots[outputs].tolist()),
                    " to ".join(ends),
                    f"{present.sum():,} of {present[:, outputs].size:,}",
                    f"{complete[mine].sum():,}",
                    f"{(twins[mine] & present).sum():,}",
                    byte_size(size[mine].sum()) + gone,
                )
            )
    return [row for of_set in rows.values() for row in of_set]


def _title(selection: Selection) -> str:
    about = provenance(selection)
    run = f" {selection.runs[0].name}" if len(selection.runs) == 1 else ""
    return f"Lake {about['suite']} {about['volume']}{run} at {selection.log.storage.location}"


def as_text(selection: Selection) -> str:
    rows = [COLUMNS, *coverage_rows(selection)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([_title(selection), *lines])


def as_html(selection: Selection) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in coverage_rows(selection))
    return (
        f"<div><strong>{html.escape(_title(selection))}</strong>"
        f"<table><thead>{line('th', COLUMNS)}</thead><tbody>{body}</tbody></table></div>"
    )
