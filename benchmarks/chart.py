#!/usr/bin/env python3
"""Draw the chart of docs/performance.md from what `run.py --json` wrote, and print its table.

chart.py RESULTS.json ../docs/speed.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

Row = dict[str, dict[str, float]]

BARS = {"wholestep": "#1565c0", "JAX": "#ef9a3c", "fastest PyTorch peer": "#9e9e9e"}


def fastest_peer(row: Row) -> str:
    return min(row.keys() - {"wholestep", "jax"}, key=lambda runner: row[runner]["step"])


def seconds(row: Row) -> list[float]:
    """In the order of BARS."""
    return [row[runner]["step"] for runner in ("wholestep", "jax", fastest_peer(row))]


def draw(results: dict[str, Row], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "wholestep"})
    figure, axes = plt.subplots(figsize=(7.5, 6), layout="constrained")
    for number, (label, colour) in enumerate(BARS.items()):
        ratios = [row["eager"]["step"] / seconds(row)[number] for row in results.values()]
        places = [place + 0.28 * (number - 1) for place in range(len(results))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.26, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=7)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="speed over eager PyTorch", ylim=(len(results) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(results)), list(results))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    draw(results, options.chart)
    for name, row in results.items():
        ours, jax, peer = seconds(row)
        times = [f"{time * 1e6:,.0f}" for time in (row["eager"]["step"], peer, jax, ours)]
        times[1] += f" ({fastest_peer(row)})"
        print("|", " | ".join([name, *times, f"{peer / ours:.2f}x", f"{jax / ours:.2f}x"]), "|")


if __name__ == "__main__":
    main()
