"""Draw the first table of docs/performance.md as a bar chart."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def headline_ratios() -> dict[str, float]:
    """Return the speed-up in each row of the page's first table, by feature and peer."""
    table = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    ratios = {}
    for line in table.splitlines()[2:]:
        feature, _, _, peer, _, ratio = line.replace("`", "").strip("| ").split(" | ")
        ratios[f"{feature}\nagainst {peer}"] = float(re.findall(r"([\d.]+)x", ratio)[0])
    return ratios


def main() -> None:
    ratios = dict(sorted(headline_ratios().items(), key=lambda item: item[1]))
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    ax.bar_label(bars, [f"{ratio:g}x" for ratio in ratios.values()], padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.5, 1.6 * max(ratios.values())))
    ax.set_xlabel("The peer's time over ours (two cores, synthetic data)")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.tick_params(axis="y", labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
