"""Draws a run that `python -m benchmarks --json` saved: our speed over the best peer's."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.worker import Measurement

_FASTER, _SLOWER = "#2a7ab0", "#d1603d"


def load(path: Path) -> dict[str, report.Row]:
    return {
        workload: {
            peer: {name: Measurement(**fields) for name, fields in passes.items()}
            for peer, passes in row.items()
        }
        for workload, row in json.loads(path.read_text())["workloads"].items()
    }


def draw(rows: dict[str, report.Row]) -> Figure:
    rows = {name: row for name, row in rows.items() if report.speedup(row, "forward")}
    figure = Figure(figsize=(9, 1 + 0.24 * len(rows)), layout="constrained")
    for axes, column in zip(
        figure.subplots(1, 2, sharey=True), ("forward", "training"), strict=True
    ):
        for position, row in enumerate(rows.values()):
            if found := report.speedup(row, column):
                ratio, peer = found
                axes.barh(position, ratio, color=_FASTER if ratio >= 1 else _SLOWER)
                axes.text(max(ratio, 1), position, f" {ratio:.2f} {peer}", va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), list(rows), fontsize=8)
        axes.set(title=column.capitalize(), xlabel="Best peer's time over jax_flash's")
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.25 * axes.get_xlim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("run", type=Path, help="the JSON file")
    parser.add_argument("picture", type=Path, help="where to save the chart")
    arguments = parser.parse_args()
    draw(load(arguments.run)).savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
