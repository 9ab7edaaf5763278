"""The table of what a selection contains, which a `Lake` and the `status` command print."""

import html
import itertools
from collections.abc import Iterable

import numpy as np

from camels_lake.errors import aligned, byte_size
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import released_run_count
from camels_lake.store.stored_products import redshift_of

COLUMNS = ("set", "product", "runs", "snapshots", "z", "boxes", "all fields", "twins", "size")


def _format_ranges(numbers: Iterable[int]) -> str:
    """Return the distinct numbers as sorted ranges such as `0-33, 90`, or as `none`.

    Of more than six ranges, the middle ones are replaced by `...`.
    """
    # Consecutive numbers all differ from their positions by the same amount.
    streaks = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ranges = []
    for _, streak in streaks:
        first, *rest = (number for _, number in streak)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > 6:
        ranges = [*ranges[:3], "...", *ranges[-2:]]
    return ", ".join(ranges) or "none"


def _format_redshifts(a: np.ndarray) -> str:
    """Return the redshift range of some scale factors, such as `4.01 to 0.00`; `-` for none."""
    if not a.size:
        return "-"
    z = redshift_of(a)
    highest, lowest = (f"{abs(end):.2f}" for end in (z.max(), z.min()))  # never "-0.00"
    return highest if highest == lowest else f"{highest} to {lowest}"


def coverage_rows(selection: Selection) -> list[tuple[str, ...]]:
    """Return the summary table as text cells: a row of `COLUMNS` for each set and product.

    A product that a set lacks gets no row, except for the first product that the lake has.
    """
    sets = np.array([run.set for run in selection.runs])
    in_lake = [product for product in PRODUCTS if product in selection.log.product_rows]
    if offer := selection.offer:
        in_lake = [p for p in PRODUCTS if p in (*in_lake, *offer.main_products[:1])]
    rows_by_set: dict[str, list[tuple[str, ...]]] = {name: [] for name in sets.tolist()}
    for product in in_lake:
        is_whole_run = PRODUCTS[product].whole_run
        boxes = selection.requiring((product,)) if is_whole_run else selection
        has_product = boxes.grid.has_data(product)
        twin_has_product = boxes.twin_grid.has_data(product)
        a, complete, size, dropped = (
            boxes.grid.values(product, name) for name in ("a", "complete", "bytes", "dropped")
        )
        for set_name, rows in rows_by_set.items():
            in_set = sets == set_name
            present = has_product[in_set]
            if not present.any() and product != in_lake[0]:  # every set gets at least one row
                continue
            available = boxes.grid.available(product)[in_set]
            outputs = available.any(axis=0) | boxes.named_snapshots
            runs = f"{in_set.sum():,}"
            if released := released_run_count(selection.suite, selection.volume, set_name):
                runs += f" of {released:,}"
            if is_whole_run:
                snapshots, redshifts = "all", "-"
            else:
                snapshots = _format_ranges(boxes.grid.snapshots[outputs].tolist())
                times = a[in_set][present]
                if offer:
                    numbers = boxes.grid.snapshots[available.any(axis=0)].tolist()
                    times = np.array([boxes.times[n] for n in numbers if n in boxes.times])
                redshifts = _format_redshifts(times)
            stored_size = byte_size(size[in_set].sum())
            if dropped_count := dropped[in_set].sum():
                stored_size += f" ({dropped_count:,} dropped)"
            counts = (
                f"{present.sum():,} of {present[:, outputs].size:,}",
                f"{complete[in_set].sum():,}",
                f"{(twin_has_product[in_set] & present).sum():,}",
            )
            rows.append((set_name, product, runs, snapshots, redshifts, *counts, stored_size))
    return [row for rows in rows_by_set.values() for row in rows]


def _title(selection: Selection) -> str:
    """Return the summary's heading: the suite, volume, run (if only one) and location."""
    attrs = provenance(selection)
    run = f" {selection.runs[0].name}" if len(selection.runs) == 1 else ""
    source = f", filled from {selection.offer.request.source}" if selection.offer else ""
    log = selection.log
    location = log.storage.location
    if log.is_fixed:
        tag = f" (tag {log.opened_tag})" if log.opened_tag else ""
        location += f", as of commit {log.last_commit}{tag}"
    return f"Lake {attrs['suite']} {attrs['volume']}{run} at {location}{source}"


def _absent_pairs(listed: SelectionList) -> list[str]:
    """Return a sentence for each selected suite and volume that has none of the selected runs."""
    pairs = {(part.suite, part.volume) for part in listed.parts}
    every = itertools.product(listed.suites, listed.volumes)
    return [f"{' '.join(pair)} has none of these boxes." for pair in every if pair not in pairs]


def as_text(listed: SelectionList) -> str:
    """Return the summary for a terminal: an aligned table for each suite and volume."""
    return "\n\n".join([*map(_text_table, listed.parts), *_absent_pairs(listed)])


def as_html(listed: SelectionList) -> str:
    """Return the summary for a notebook: an HTML table for each suite and volume."""
    absent = (f"<p>{html.escape(text)}</p>" for text in _absent_pairs(listed))
    return "".join([*map(_html_table, listed.parts), *absent])


def _text_table(selection: Selection) -> str:
    """Return the summary of a selection as an aligned table."""
    rows = [COLUMNS, *coverage_rows(selection)]
    return "\n  ".join([_title(selection), *aligned(rows)])


def _html_table(selection: Selection) -> str:
    """Return the summary of a selection as an HTML table."""

    def table_row(tag: str, cells: Iterable[str]) -> str:
        """Return one HTML table row, with each cell's text escaped and wrapped in `tag`."""
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(table_row("td", row) for row in coverage_rows(selection))
    return (
        f"<div><strong>{html.escape(_title(selection))}</strong>"
        f"<table><thead>{table_row('th', COLUMNS)}</thead><tbody>{body}</tbody></table></div>"
    )
