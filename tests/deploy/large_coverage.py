"""The coverage of a set of 1,024 runs at 91 outputs, which two browser tests look at."""

import re

from tests.helpers.index_only_lakes import write_index


def write_large_index(root):
    """Write the log of 1,024 runs at 91 outputs, in which one run's last output has been freed."""
    runs = {f"SB35_{n}": {number: {} for number in range(91)} for n in range(1024)}
    runs["SB35_7"][90] = {"dropped": True}
    write_index(root, "IllustrisTNG", "L50n512", runs, ("snapshot", "subfind"))


def check_large_coverage(page):
    """Check that a page shows the lake of `write_large_index`."""
    from playwright.sync_api import expect

    table = page.locator(".set", has_text="1,024 runs")
    expect(table.locator(".count")).to_have_text([re.compile(r"^93,183 of 93,184\s+1 freed$")] * 2)
    cells = table.locator(".states span")
    expect(cells).to_have_count(2 * 91)
    expect(cells.last).to_have_attribute("title", "snapshot 90: 1,023 of 1,024 runs, 1 freed")
