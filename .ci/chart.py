"""Draws docs/weight_only.svg from the first table of that suite in docs/performance.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def first_table(section: str) -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().split(f"## `{section}`")[1].splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    rows = itertools.takewhile(lambda line: line.startswith("|"), rest)
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in rows]


def main() -> None:
    (_, *counts), _, *rows = first_table("weight_only")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fewbits"})
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    places, width = range(len(counts)), 0.75 / len(rows)
    for index, (name, *ratios) in enumerate(rows):
        shift = (index - (len(rows) - 1) / 2) * width
        axes.bar([x + shift for x in places], list(map(float, ratios)), width, label=name)
    axes.axhline(1, color="black", linewidth=1, label="bfloat16")
    axes.set_xticks(places, [f"M = {count.removeprefix('M = ')}" for count in counts])
    axes.set(ylabel="speed over bfloat16", title="linear with 4-bit weights on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "weight_only.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
