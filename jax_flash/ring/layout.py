"""Which chunks of a sequence each device holds."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jax_flash.arguments import as_array
from jax_flash.ir.placement import sharded, spec_of


def chunks_held(layout: str, devices: int) -> np.ndarray:
    """For each device, the numbers of its chunks among the sequence's equal chunks."""
    first = np.arange(devices)[:, None]
    if layout == "contiguous":
        return first
    if layout == "zigzag":
        return np.hstack([first, 2 * devices - 1 - first])
    raise ValueError(f'`layout` must be "contiguous" or "zigzag", not {layout!r}.')


def to_zigzag(array: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Reorders a whole sequence so that an even split among `devices` gives the zigzag layout.

    Of `2 * devices` equal chunks, device i then holds the i-th and the i-th from the end. A NumPy
    array stays one.
    """
    return _reorder(array, _zigzag_order(devices), axis)


def from_zigzag(array: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Undoes `to_zigzag`."""
    return _reorder(array, np.argsort(_zigzag_order(devices)), axis)


def _zigzag_order(devices: int) -> np.ndarray:
    if operator.index(devices) < 1:
        raise ValueError(f"`devices` must be at least 1, got {devices}.")
    return chunks_held("zigzag", devices).ravel()


def _reorder(value: ArrayLike, order: np.ndarray, axis: int) -> Any:
    array = as_array("array", value)
    axis = normalize_axis_index(axis, array.ndim)
    if array.shape[axis] % len(order):
        raise ValueError(
            f"The zigzag layout on {len(order) // 2} devices needs a length that is a multiple of "
            f"{len(order)}, but axis {axis} of {array.shape} has {array.shape[axis]}. Pad it."
        )

    def reordered(whole: Any, numpy: Any) -> Any:
        chunks = numpy.split(whole, len(order), axis)
        return numpy.concatenate([chunks[number] for number in order], axis)

    if isinstance(array, np.ndarray):
        return reordered(array, np)
    # An Explicit axis cannot be cut.
    mesh, spec = jax.typeof(array).sharding.mesh, spec_of(array)
    whole = sharded(array, mesh, (*spec[:axis], None, *spec[axis + 1 :]))
    return sharded(reordered(whole, jnp), mesh, spec)
