"""Comparisons whose failure says, in one line, what is wrong and where."""

from typing import NamedTuple

import numpy as np
import pytest


class Expected(NamedTuple):
    value: np.ndarray
    bound: np.ndarray | float  # on the absolute error; broadcasts to `value`
    dtype: np.dtype | None = None


def assert_close(results, expected):
    __tracebackhide__ = True
    if text := verdict(results, expected):
        pytest.fail(text)


def assert_same_bits(results, others):
    """Takes two dicts of arrays. A NaN fails too."""
    __tracebackhide__ = True
    assert_close(results, {name: Expected(x, 0.0, x.dtype) for name, x in others.items()})


def verdict(results, expected):
    """What is wrong with these arrays, or None."""
    assert results.keys() == expected.keys()
    problems = {name: _problem(name, results[name], expected[name]) for name in expected}
    wrong = [f"{name}: {problem}" for name, problem in problems.items() if problem]
    right = [name for name, problem in problems.items() if not problem]
    return " | ".join([*wrong, f"right: {' '.join(right) or 'none'}"]) if wrong else None


def _problem(name, result, expected):
    value = np.asarray(expected.value, np.float64)
    if result.shape != value.shape:
        return f"shape {result.shape}, not {value.shape}"
    if expected.dtype is not None and result.dtype != expected.dtype:
        return f"dtype {result.dtype}, not {expected.dtype}"
    result = np.asarray(result, np.float64)
    bound = np.broadcast_to(expected.bound, value.shape)
    with np.errstate(all="ignore"):
        error = np.where(result == value, 0, np.abs(result - value))
        wrong = ~(error <= bound)
        if not wrong.any():
            return None
        excess = np.where(wrong, np.where(np.isfinite(error), error / bound, 0), -1)
    worst = np.unravel_index(excess.argmax(), excess.shape)
    kinds = {"NaN": np.isnan(result), "inf": np.isinf(result), "zero": result == 0}
    counts = [f", {(wrong & kind).sum()} {n}" for n, kind in kinds.items() if (wrong & kind).any()]
    places = [
        f"{axis} {_ranges(np.moveaxis(wrong, i, 0).reshape(wrong.shape[i], -1).any(1))}"
        for i, axis in enumerate(_axis_names(name, wrong.ndim))
    ]
    return (
        f"{wrong.sum()}/{wrong.size} wrong{''.join(counts)}, worst {excess[worst]:.3g}x bound "
        f"{bound[worst]:.2g} (got {result[worst]:.4g} want {value[worst]:.4g} "
        f"at {list(map(int, worst))}) {' '.join(places)}"
    )


def _axis_names(name, count):
    if name in ("out", "dq", "dk", "dv"):
        last = ["row", "head", "feature"]
    else:
        last = {"residual": ["row", "head"], "dbias": ["head", "row", "key"]}.get(name)
    return (["example"] * count + last)[len(last) :] if last else ["index"] * count


def _ranges(flags):
    """Such as `0-63,128/200`, for an axis of 200."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}" if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in edges]
    if len(runs) > 4:
        runs = [*runs[:3], f"..({flags.sum()})..", runs[-1]]
    return f"{','.join(runs)}/{len(flags)}"
