"""Draws the charts of docs/performance.md from its tables: python benchmarks/chart.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART_AND_TABLE = re.compile(r"!\[(.*)\]\((.*)\)\n\n((?:\|.*\n)+)")


def draw(title, table, path):
    """A bar for each speed-up in the columns that are headed "over" something."""
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    columns = [number for number, name in enumerate(header) if " over " in name]
    figure, axes = plt.subplots(figsize=(7, 1 + 0.22 * len(rows) * len(columns)), layout="constrained")
    height = 0.8 / len(columns)
    for place, column in enumerate(columns):
        values = np.array([float(row[column].removesuffix("x")) for row in rows])
        bars = axes.barh(np.arange(len(rows)) + place * height, values - 1, height, left=1, label=header[column])
        axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=8)
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, [row[0] for row in rows])
    axes.set(xscale="log", title=title, xlim=(0.5, axes.get_xlim()[1] * 1.5))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(columns))
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusee"})
    for title, name, table in CHART_AND_TABLE.findall(PAGE.read_text()):
        draw(title, table, PAGE.parent / name)
