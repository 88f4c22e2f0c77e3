"""Drafts segment ids of any integer dtype for backends that compare int32."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_flash.ir.build import convert, op
from jax_flash.ir.captures import AnyArray, Captures, outside
from jax_flash.ir.expr import COLUMN, ROW, Expr
from jax_flash.problem import Segments


class SegmentsDraft(NamedTuple):
    segments: Segments | None = None
    # Tells apart 64-bit ids whose low halves are equal.
    mask: Expr | None = None
    query_padding: Expr | None = None
    key_padding: Expr | None = None


def draft_segments(
    ids: tuple[AnyArray, AnyArray] | None, pad: AnyArray | None, captures: Captures
) -> SegmentsDraft:
    if ids is None:
        return SegmentsDraft()
    arrays = _narrowed([*ids] if pad is None else [*ids, pad])
    views = [
        captures.view(x, *axes) for x, axes in zip(arrays, ([ROW], [COLUMN], []), strict=False)
    ]
    halves = [[outside(convert(view, np.int32)) for view in views]]
    if any(view.dtype.itemsize == 8 for view in views):
        high = (op("shift_right_arithmetic", convert(view, np.int64), 32) for view in views)
        halves.append([outside(convert(half, np.int32)) for half in high])

    def is_padding(side: int) -> Expr | None:
        if pad is None:
            return None
        equal = [op("eq", half[side], half[2]) for half in halves]
        return op("and", *equal) if len(equal) > 1 else equal[0]

    mask = op("eq", *halves[1][:2]) if len(halves) > 1 else None
    return SegmentsDraft(Segments(*halves[0][:2]), mask, is_padding(0), is_padding(1))


def _narrowed(ids: list[AnyArray]) -> list[AnyArray]:
    """Gives NumPy ids a dtype in which JAX keeps them distinct, with 32 bits if it can."""
    static = [array for array in ids if isinstance(array, np.ndarray)]
    if len(static) == len(ids) and not _all_fit(static, np.int32):
        wide = [array.astype(np.int64) for array in static]
        labels = np.unique(np.concatenate([array.ravel() for array in wide]))
        return [np.asarray(np.searchsorted(labels, array), np.int32) for array in wide]
    traced = [array.dtype for array in ids if isinstance(array, jax.Array)]
    for dtype in (np.dtype(np.int32), *traced, jax.dtypes.canonicalize_dtype(np.int64)):
        if _all_fit(static, dtype):
            return [np.asarray(x, dtype) if isinstance(x, np.ndarray) else x for x in ids]
    raise ValueError(
        f"`segment_ids` or `pad_segment_id` holds a value that the {traced[0]} JAX array among "
        "them cannot. Use smaller ids, or turn `jax_enable_x64` on."
    )


def _all_fit(arrays: list[np.ndarray], dtype: DTypeLike) -> bool:
    return all(np.array_equal(array, array.astype(dtype)) for array in arrays)
