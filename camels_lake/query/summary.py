"""Summaries of what a selection contains: its index, and the table that a `Lake` prints."""

import html
import itertools
from collections.abc import Iterable

import numpy as np
import xarray as xr

from camels_lake.errors import byte_size
from camels_lake.query.coordinates import GRID_DIMS, box_coordinates, drop_scalar_dims
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.schema.products import PRODUCTS, SNAPSHOT, STORED_PRODUCTS
from camels_lake.schema.suites import released_run_count
from camels_lake.store.stored_products import redshift_of, species_counts

COLUMNS = ("set", "product", "runs", "snapshots", "z", "boxes", "all fields", "twins", "size")


def index_of(selection: Selection) -> xr.Dataset:
    """Return the Dataset of `Lake.index`: what is stored for each box of a selection."""
    grid = selection.grid
    in_lake = [product for product in STORED_PRODUCTS if product in selection.log.product_rows]
    sizes = sum(
        grid.values(product, "bytes")
        for product in {SNAPSHOT, *in_lake}
        if not STORED_PRODUCTS[product].whole_run
    )
    columns = {
        "present": (grid.has(SNAPSHOT), {"long_name": "particles were ingested"}),
        "all_fields": (grid.values(SNAPSHOT, "complete"), {"long_name": "with every field"}),
        "dropped": (grid.values(SNAPSHOT, "dropped"), {"long_name": "only results are left"}),
        "nbody_present": (selection.twin_grid.has(SNAPSHOT), {"long_name": "and the twin's were"}),
        "box_size": (grid.first_known("box_size"), {"units": "cMpc/h"}),
        "bytes": (sizes, {"long_name": "size in the lake, trees aside", "units": "B"}),
    }
    particles = species_counts(grid.values(SNAPSHOT, "rows"), grid.values(SNAPSHOT, "wind"))
    for species, counts in particles.items():
        columns[f"n_{species}"] = counts, {"long_name": f"particles of {species}"}
    variables = {
        name: xr.Variable(GRID_DIMS, values, attrs) for name, (values, attrs) in columns.items()
    }
    for product in in_lake:
        if product in PRODUCTS and product != SNAPSHOT:
            variables[f"has_{product}"] = _product_flags(selection, product)
    if "subfind" in in_lake:
        rows = grid.values("subfind", "rows")
        variables["n_halos"] = xr.Variable(GRID_DIMS, rows[..., 0], {"long_name": "FoF groups"})
        variables["n_subhalos"] = xr.Variable(GRID_DIMS, rows[..., 1], {"long_name": "subhalos"})
    index = xr.Dataset(variables, box_coordinates(selection), provenance(selection))
    return drop_scalar_dims(index, selection)


def _product_flags(selection: Selection, product: str) -> xr.Variable:
    """Return whether each box has a product, or each run if it is a product of whole runs.

    The result is a boolean variable over (run, snapshot), or over `run` alone.
    """
    attrs = {"long_name": f"{PRODUCTS[product].plural} were ingested"}
    if PRODUCTS[product].whole_run:
        return xr.Variable("run", selection.requiring((product,)).grid.present[:, 0], attrs)
    return xr.Variable(GRID_DIMS, selection.grid.has(product), attrs)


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
    rows_by_set: dict[str, list[tuple[str, ...]]] = {name: [] for name in sets.tolist()}
    for product in in_lake:
        is_whole_run = PRODUCTS[product].whole_run
        boxes = selection.requiring((product,)) if is_whole_run else selection
        has_product, twin_has_product = boxes.grid.has(product), boxes.twin_grid.has(product)
        a, complete, size, dropped = (
            boxes.grid.values(product, name) for name in ("a", "complete", "bytes", "dropped")
        )
        for set_name, rows in rows_by_set.items():
            in_set = sets == set_name
            present = has_product[in_set]
            if not present.any() and product != in_lake[0]:  # every set gets at least one row
                continue
            outputs = present.any(axis=0) | boxes.named_snapshots
            runs = f"{in_set.sum():,}"
            if released := released_run_count(selection.suite, selection.volume, set_name):
                runs += f" of {released:,}"
            if is_whole_run:
                snapshots, redshifts = "all", "-"
            else:
                snapshots = _format_ranges(boxes.grid.snapshots[outputs].tolist())
                redshifts = _format_redshifts(a[in_set][present])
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
    return f"Lake {attrs['suite']} {attrs['volume']}{run} at {selection.log.storage.location}"


def as_text(selection: Selection) -> str:
    """Return the summary of a selection as an aligned table for a terminal."""
    rows = [COLUMNS, *coverage_rows(selection)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([_title(selection), *lines])


def as_html(selection: Selection) -> str:
    """Return the summary of a selection as an HTML table for a notebook."""

    def table_row(tag: str, cells: Iterable[str]) -> str:
        """Return one HTML table row, with each cell's text escaped and wrapped in `tag`."""
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(table_row("td", row) for row in coverage_rows(selection))
    return (
        f"<div><strong>{html.escape(_title(selection))}</strong>"
        f"<table><thead>{table_row('th', COLUMNS)}</thead><tbody>{body}</tbody></table></div>"
    )
