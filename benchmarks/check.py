"""Checks a full-size result against NumPy, on a sample of the last head's queries.

The cotangent is zero outside the sample, so the sample alone decides every gradient, and the very
program that is timed can be checked in milliseconds.
"""

from __future__ import annotations

import math

import numpy as np

from benchmarks.workloads import Arrays, Inputs, Workload

# Rounding to bfloat16 costs a tenth of this.
TOLERANCE = 0.03


class WrongResult(Exception):
    pass


def sampled_rows(w: Workload) -> np.ndarray:
    return np.unique(np.linspace(w.queries // 64, w.queries - 1, 150).astype(np.int32))


def sampled_cotangent(w: Workload, cotangent: np.ndarray) -> np.ndarray:
    sample = -1, sampled_rows(w), -1
    sparse = np.zeros_like(cotangent)
    sparse[sample] = cotangent[sample]
    return sparse


def last_head(results: Arrays) -> Arrays:
    """All that `check` needs from the device."""
    return {
        name: x[-1] if name in ("pairs", "table") else x[-1, :, -1] for name, x in results.items()
    }


def check(w: Workload, inputs: Inputs, results: Arrays, keep: np.ndarray | None) -> float:
    """Returns the largest relative error of the `last_head` of "out" and of each gradient.

    `keep` is the sample's dropout mask. Peers do not reveal theirs, so their results must instead
    differ from those without dropout by about as much as dropout at this rate would make them.
    """
    rows = sampled_rows(w)
    expected = _reference(w, inputs, keep)
    errors = {}
    for name, result in results.items():
        got, want = np.asarray(result, np.float64), expected[name]
        got = got if name in ("key", "value", "table") else got[rows]
        errors[name] = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    low, high = 0.0, TOLERANCE
    if w.dropout and keep is None:
        noise = math.sqrt(w.dropout / (1 - w.dropout))
        low, high = noise / 1.5, noise * 1.5
    if not all(low <= error <= high for error in errors.values()):
        listed = ", ".join(f"{name} {error:.3g}" for name, error in errors.items())
        raise WrongResult(f"relative errors should be {low:.2g} to {high:.2g}, but are {listed}")
    return max(errors.values())


def _reference(w: Workload, inputs: Inputs, keep: np.ndarray | None) -> dict[str, np.ndarray]:
    arrays, rows = inputs.learned | inputs.fixed, sampled_rows(w)
    i, j = rows[:, None], np.arange(w.length)
    q, d_out = (x[-1, rows, -1].astype(np.float64) for x in (arrays["query"], inputs.cotangent))
    pages = arrays["page_table"][-1] if w.page_size else -1
    k, v = (
        arrays[name][pages, :, -1].reshape(w.length, -1).astype(np.float64)
        * arrays.get("cache_scale", 1)
        for name in ("key", "value")
    )

    scores, slope = w.scale * q @ k.T, w.scale
    if w.softcap:
        capped = np.tanh(scores / w.softcap)
        scores, slope = w.softcap * capped, slope * (1 - capped**2)
    if w.bias:
        scores = scores + w.bias_function(arrays)(-1, i, j).astype(np.float64)
    if w.is_masked:
        scores = np.where(w.visible(arrays, -1, i, j), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    kept = weights if keep is None else weights * keep / (1 - w.dropout)
    out = kept @ v
    found = {"out": out}
    if w.gated:
        gate = 1 / (1 + np.exp(-arrays["gate"][-1, rows, -1].astype(np.float64)))
        found = {"out": out * gate, "gate": d_out * out * gate * (1 - gate)}
        d_out = d_out * gate

    d_scores = kept * (d_out @ v.T) - weights * (d_out * out).sum(axis=1, keepdims=True)
    if w.bias == "t5":
        buckets = arrays["buckets"][j - i + w.length - 1]
        found["table"] = np.bincount(buckets.ravel(), d_scores.ravel(), arrays["table"].shape[1])
    d_products = d_scores * slope
    return found | {
        "query": d_products @ k,
        "key": d_products.T @ q,
        "value": kept.T @ d_out,
        "pairs": d_scores,
    }
