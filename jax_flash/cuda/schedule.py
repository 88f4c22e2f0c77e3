"""Cuts a pass into items, so that they fill the GPU and share what is in L2."""

from __future__ import annotations

from typing import NamedTuple

from jax_flash.cuda.device import Target
from jax_flash.cuda.layout import Sizes, ceil_div
from jax_flash.cuda.sm80_plan import PortableTiling
from jax_flash.cuda.tiling import Tiling

# What all multiprocessors can share of an H100's 50 MB.
_L2_BYTES = 28 << 20
# The least that is worth a split of its own, and the most that one takes if lengths are uneven.
_FEWEST_KEYS, _MOST_RAGGED_KEYS = 128, 1024


def slots(target: Target, tiling: Tiling) -> int:
    """How many blocks run at once."""
    resident = tiling.resident_blocks(target) if isinstance(tiling, PortableTiling) else 1
    return target.multiprocessors * resident


class Parts(NamedTuple):
    """How the queries that meet one tile of keys are shared out among blocks."""

    of_heads: int
    of_rows: int
    row_tiles: int  # in each part


def parts(target: Target, sizes: Sizes, tiling: Tiling) -> Parts:
    """One part, unless that would leave much of the GPU idle."""
    room = slots(target, tiling)
    items = sizes.examples * sizes.key_heads * ceil_div(sizes.columns, tiling.columns)
    divisors = [count for count in range(1, sizes.group + 1) if sizes.group % count == 0]
    of_heads = next((x for x in divisors if items * x >= 1.5 * room), sizes.group)
    row_tiles = ceil_div(sizes.rows, tiling.rows)
    # Fewer than four steps would not pay for their partial sums.
    of_rows = max(1, min(room // (items * of_heads), row_tiles // 4))
    each = ceil_div(row_tiles, of_rows)
    return Parts(of_heads, ceil_div(row_tiles, each), each)


class Splits(NamedTuple):
    """How the keys that one tile of queries sees are shared out among blocks."""

    number: int
    least_tiles: int


def splits(target: Target, sizes: Sizes, tiling: Tiling, is_ragged: bool) -> Splits:
    packs = sizes.examples * sizes.heads // tiling.pack
    items = packs * ceil_div(sizes.rows, tiling.rows) * tiling.slices
    room = slots(target, tiling)
    # More than four blocks a multiprocessor would only lengthen the merge.
    count = min(room, 4 * target.multiprocessors) // items
    tiles = ceil_div(sizes.columns, tiling.columns)
    count = ceil_div(tiles, ceil_div(tiles, max(count, 1)))
    if is_ragged and items < 4 * room and sizes.rows <= tiling.rows:
        # Short items even out the lengths, up to a number that keeps their partial sums small.
        count = max(count, min(ceil_div(sizes.columns, _MOST_RAGGED_KEYS), 8 * room // items))
    count = max(1, min(count, sizes.columns // (2 * _FEWEST_KEYS)))
    return Splits(count, ceil_div(_FEWEST_KEYS, tiling.columns))


def section(target: Target, tiling: Tiling, units: int, tiles: int, least: int) -> int:
    """How many units run interleaved: two items a block, so that short ones can fill the tail."""
    wanted = max(least, ceil_div(2 * slots(target, tiling), tiles))
    return _evened(units, wanted)


def _evened(units: int, section: int) -> int:
    """Leaves no short section at the end."""
    return ceil_div(units, max(1, units // section))


def backward_section(target: Target, sizes: Sizes, tiling: Tiling, units: int, causal: bool) -> int:
    """A block waits less for its turn at the queries' gradient if the one before it started long
    ago, but what that one left behind should still be in L2."""
    step_bytes = 2 * tiling.rows * (tiling.key_dim + tiling.value_dim) + 4 * tiling.share_floats
    steps = sizes.group * sizes.rows / tiling.rows / (2 if causal else 1)
    least = min(max(int(_L2_BYTES / (steps * step_bytes)), 8), 32) if tiling.is_fused else 1
    if tiling.is_fused and isinstance(tiling, PortableTiling):
        # These pass a turn on two steps late, and need half the bandwidth.
        least *= 6 if causal else 2
    elif tiling.is_fused and not causal and steps >= 128:
        # Items this long drift apart, so few heads must share L2. Four steps apart is enough.
        return _evened(units, max(2, int(4 * target.multiprocessors / steps)))
    return section(target, tiling, units, ceil_div(sizes.columns, tiling.columns), least)


def run_length(target: Target, tiling: Tiling, items: int, steps: int) -> int:
    """How many of its `steps` each item of an operand's gradient sums, for about three waves."""
    runs = max(1, min(3 * slots(target, tiling) // items, steps // 4))
    return ceil_div(steps, runs)
