"""Formats measurements as Markdown."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.peers import OURS
from benchmarks.worker import Measurement

# By peer, then by pass. A peer that cannot do the workload is absent.
Row = Mapping[str, Mapping[str, Measurement]]

_COLUMNS = "forward", "backward", "training"


def header(names: Sequence[str]) -> str:
    titles = ["Workload", *names]
    legend = "Microseconds: forward / backward / training. Backward is training less forward."
    if len(names) > 1:
        titles += [column.capitalize() for column in _COLUMNS]
        legend += " Ratios are the best peer's time over ours, so above 1 we are faster."
    return f"{legend}\n{table_header(titles)}"


def table_row(workload: str, row: Row, names: Sequence[str]) -> str:
    cells = [workload, *(_cell(row[name]) if name in row else "" for name in names)]
    if len(names) > 1:
        cells += [_ratio(row, column) for column in _COLUMNS]
    return table_line(cells)


def failures(rows: Mapping[str, Row]) -> Iterator[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for workload, peer, name, measurement in _flatten(rows):
        if measurement.failure:
            places.setdefault((peer, measurement.failure), []).append(f"{workload} {name}")
    for (peer, failure), where in places.items():
        yield f"- {peer} failed on {', '.join(where)}: {textwrap.shorten(failure, 500)}"


def kernels(rows: Mapping[str, Row]) -> Iterator[str]:
    for workload, peer, name, measurement in _flatten(rows):
        if measurement.by_kernel:
            times = (f"{us:.0f} `{kernel[:60]}`" for kernel, us in measurement.by_kernel.items())
            yield f"- {workload}, {peer}, {name}: {', '.join(times)}"


def _flatten(rows: Mapping[str, Row]) -> Iterator[tuple[str, str, str, Measurement]]:
    for workload, row in rows.items():
        for peer, passes in row.items():
            for name, measurement in passes.items():
                yield workload, peer, name, measurement


def _time(passes: Mapping[str, Measurement], column: str) -> float | None:
    if column != "backward":
        return passes[column].microseconds if column in passes else None
    forward, training = _time(passes, "forward"), _time(passes, "training")
    return training - forward if forward and training else None


def _cell(passes: Mapping[str, Measurement]) -> str:
    if all(measurement.failure for measurement in passes.values()):
        return "failed"
    times = [
        _time(passes, column) for column in _COLUMNS if "training" in passes or column in passes
    ]
    return " / ".join("failed" if time is None else f"{time:.0f}" for time in times)


def speedup(row: Row, column: str) -> tuple[float, str] | None:
    """The best peer's time over ours, and its name."""
    times = {name: time for name, passes in row.items() if (time := _time(passes, column))}
    ours = times.pop(OURS.name, None)
    if not ours or not times:
        return None
    best = min(times, key=times.__getitem__)
    return times[best] / ours, best


def _ratio(row: Row, column: str) -> str:
    return "{:.2f} {}".format(*found) if (found := speedup(row, column)) else ""


def table_header(titles: Sequence[str]) -> str:
    return f"\n{table_line(titles)}\n{table_line(['---'] * len(titles))}"


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
