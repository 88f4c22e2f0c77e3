"""Cuts a pass into items, so that they fill the GPU and share what is in L2."""

from __future__ import annotations

import math
from typing import NamedTuple

from jax_flash.cuda.device import Target
from jax_flash.cuda.layout import Sizes, ceil_div
from jax_flash.cuda.sm80_plan import FEW_QUERIES, PortableTiling
from jax_flash.cuda.tiling import Reach, Tiling

# What all multiprocessors can share of an H100's 50 MB.
_L2_BYTES = 28 << 20
# What an item of keys costs besides its steps, counted in queries: mostly its sums' way to memory.
_ROWS_PER_WHOLE_ITEM, _ROWS_PER_PART = 96, 384
_TYPICAL_WINDOW = 1024
# How much later than its neighbour an item should start, so that it need not wait for its turns.
_STEPS_APART = 3
# Bounds the memory that partial sums take.
_MOST_WAVES_OF_PARTS = 10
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


def parts(target: Target, sizes: Sizes, tiling: Tiling, reach: Reach) -> Parts:
    """One part, unless that would leave enough of the GPU idle to pay for partial sums."""
    room = slots(target, tiling)
    whole_items = sizes.examples * sizes.key_heads * ceil_div(sizes.columns, tiling.columns)
    row_tiles = ceil_div(sizes.rows, tiling.rows)
    reached = _TYPICAL_WINDOW // tiling.rows if reach.is_local else row_tiles

    def duration(parts: Parts) -> float:
        count = parts.of_heads * parts.of_rows
        steps = sizes.group // parts.of_heads * min(parts.row_tiles, reached)
        overhead = (_ROWS_PER_WHOLE_ITEM if count == 1 else _ROWS_PER_PART) / tiling.rows
        waves = whole_items * count / room
        if reach == Reach.ALL:
            return math.ceil(waves) * (steps + overhead)
        # Short items fill the gaps between long ones, but not the last wave's whole tail.
        return max(steps + overhead, (waves + 0.5) * (steps / 2 + overhead))

    heads = [count for count in range(1, sizes.group + 1) if sizes.group % count == 0]
    lengths = {ceil_div(row_tiles, count) for count in range(1, room + 1)}
    choices = (Parts(x, ceil_div(row_tiles, each), each) for x in heads for each in sorted(lengths))
    most = max(1, _MOST_WAVES_OF_PARTS * room // whole_items)
    affordable = (parts for parts in choices if parts.of_heads * parts.of_rows <= most)
    # Of equals, the one that cuts rows least.
    return min(affordable, key=lambda parts: (duration(parts), parts.of_rows))


class Splits(NamedTuple):
    """How the keys that one tile of queries sees are shared out among blocks."""

    number: int
    least_tiles: int


def splits(target: Target, sizes: Sizes, tiling: Tiling, is_ragged: bool) -> Splits:
    packs = sizes.examples * sizes.heads // tiling.pack
    items = packs * ceil_div(sizes.rows, tiling.rows) * tiling.slices
    room = slots(target, tiling)
    count = room // items
    tiles = ceil_div(sizes.columns, tiling.columns)
    count = ceil_div(tiles, ceil_div(tiles, max(count, 1)))
    if is_ragged and items < 4 * room and sizes.rows <= tiling.rows:
        # Short items even out the lengths, up to a number that keeps their partial sums small.
        count = max(count, min(ceil_div(sizes.columns, _MOST_RAGGED_KEYS), 8 * room // items))
    most = max(1, sizes.columns // (2 * _FEWEST_KEYS))
    count = max(1, min(count, most))
    if sizes.rows <= min(tiling.rows, FEW_QUERIES):
        # What an item costs besides its keys, mostly for its partial sums, counted in keys.
        overhead = 16 + 4 * sizes.rows * tiling.pack
        count = min(
            range(count, min(count + 8, most) + 1),
            key=lambda x: _decoding_waves(x * items, room) * (sizes.columns / x + overhead),
        )
    return Splits(count, ceil_div(_FEWEST_KEYS, tiling.columns))


def _decoding_waves(items: int, room: int) -> float:
    """A last wave of few blocks cannot keep memory busy, and takes nearly as long as a full one."""
    full, rest = divmod(items - 1, room)
    return full + max((rest + 1) / room, 0.75)


class Order(NamedTuple):
    """The kernels' `ItemOrder`."""

    units: int
    tiles: int
    early_units: int
    early_section: int
    late_section: int
    reverses_early: bool = False

    @classmethod
    def in_sections(cls, units: int, tiles: int, section: int) -> Order:
        """The late sections have one unit more, so that none is left short."""
        sections = max(1, units // section)
        size, larger = divmod(units, sections)
        return cls(units, tiles, (sections - larger) * size, size, size + 1)


def section(target: Target, tiling: Tiling, tiles: int, least: int) -> int:
    """How many units run interleaved: two items a block, so that short ones can fill the tail."""
    return max(least, ceil_div(2 * slots(target, tiling), tiles))


def backward_order(
    target: Target, sizes: Sizes, tiling: Tiling, reach: Reach, parts: Parts
) -> Order:
    """A block waits less for its turn at the queries' gradient if the one before it started long
    ago, but what that one left behind should still be in L2."""
    units = sizes.examples * sizes.key_heads * parts.of_heads * parts.of_rows
    tiles = ceil_div(sizes.columns, tiling.columns)
    if not tiling.is_fused:
        return Order.in_sections(units, tiles, section(target, tiling, tiles, least=1))
    step_bytes = 2 * tiling.rows * (tiling.key_dim + tiling.value_dim) + 4 * tiling.share_floats
    steps = sizes.group * sizes.rows / tiling.rows
    units_in_l2 = int(_L2_BYTES / (steps * step_bytes))
    size = _fused_section(target, tiling, reach, tiles, steps, units_in_l2)
    if tiling.family != "sm90" or sizes.group > 1 or reach not in (Reach.CAUSAL, Reach.MASKED):
        return Order.in_sections(units, tiles, size)
    # Reversed items need little slack if they start on a diagonal; see `RowWalk`. With several
    # heads they would drift too far apart. The last section is not reversed, so that it ends short.
    is_triangle = reach == Reach.CAUSAL and sizes.columns <= sizes.rows
    slack = tiling.rows // 64 if is_triangle else _STEPS_APART
    early = max(1, int(slack * target.multiprocessors / steps))
    late = min(units, size, section(target, tiling, tiles, least=1) * tiling.rows // 64)
    return Order(units, tiles, units - late, early, late, reverses_early=True)


def _fused_section(
    target: Target, tiling: Tiling, reach: Reach, tiles: int, steps: float, units_in_l2: int
) -> int:
    if isinstance(tiling, PortableTiling):
        # These pass a turn on a step late, and need half the bandwidth.
        causal = reach != Reach.ALL
        least = min(max(units_in_l2 * (1 + causal), 8), 32) * (6 if causal else 2)
        return section(target, tiling, tiles, least)
    if reach == Reach.ALL:
        return max(2, int(_STEPS_APART * target.multiprocessors / steps))
    # Items of uneven lengths start less regularly. This lies between the slack that they need and
    # what L2 can hold. Local masks have far fewer steps than counted.
    least = {Reach.DOCUMENT: 8, Reach.WINDOW: 16}.get(reach, 2)
    return max(least, units_in_l2, int(0.83 * target.multiprocessors / math.sqrt(steps)))


def run_length(target: Target, tiling: Tiling, items: int, steps: int) -> int:
    """How many of its `steps` each item of an operand's gradient sums, for about three waves."""
    runs = max(1, min(3 * slots(target, tiling) // items, steps // 4))
    return ceil_div(steps, runs)
