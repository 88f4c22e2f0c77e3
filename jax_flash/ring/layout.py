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
    return _reorder(array, devices, axis, undo=False)


def from_zigzag(array: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Undoes `to_zigzag`."""
    return _reorder(array, devices, axis, undo=True)


def _reorder(value: ArrayLike, devices: int, axis: int, undo: bool) -> Any:
    if operator.index(devices) < 1:
        raise ValueError(f"`devices` must be at least 1, got {devices}.")
    array = as_array("array", value)
    axis = normalize_axis_index(axis, array.ndim)
    chunk, rest = divmod(array.shape[axis], 2 * devices)
    if rest:
        raise ValueError(
            f"The zigzag layout on {devices} devices needs a length that is a multiple of "
            f"{2 * devices}, but axis {axis} of {array.shape} has {array.shape[axis]}. Pad it."
        )

    # Interleaves the first half's chunks with the second half's, reversed. Slicing out each chunk
    # instead would make XLA move a split array with hundreds of transfers.
    def reordered(whole: Any, numpy: Any) -> Any:
        grid = (devices, 2) if undo else (2, devices)
        chunks = whole.reshape(*array.shape[:axis], *grid, chunk, *array.shape[axis + 1 :])
        old, new = (axis + 1, axis) if undo else (axis, axis + 1)
        early, late = numpy.moveaxis(chunks, old, 0)
        return numpy.stack([early, numpy.flip(late, axis)], new).reshape(array.shape)

    if isinstance(array, np.ndarray):
        return reordered(array, np)
    # An Explicit axis cannot be cut.
    mesh, spec = jax.typeof(array).sharding.mesh, spec_of(array)
    whole = sharded(array, mesh, (*spec[:axis], None, *spec[axis + 1 :]))
    return sharded(reordered(whole, jnp), mesh, spec)
