"""Draws a run's speed-ups over the fastest peer: python benchmarks/chart.py RUN.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    speedups = run["summary"]["speedup_over"]["fastest peer"]["workloads"]
    for name in "tiny_call", "plain_copy":  # they measure the machine, and are left out of the means too
        speedups.pop(name, None)
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    colours = ["tab:blue" if value >= 1 else "tab:red" for value in speedups.values()]
    bars = axes.barh(list(speedups), [value - 1 for value in speedups.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}x" for value in speedups.values()], padding=3)
    axes.set(
        xscale="log", xlabel="Speed-up over the fastest peer", title=run["machine"]["gpu"] or run["machine"]["cpu"]
    )
    axes.set_xlim(min(1, *speedups.values()) / 1.6, max(speedups.values()) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
    figure.savefig(sys.argv[2], metadata={"Date": None})
