"""Chooses the kernel family for a pass."""

from __future__ import annotations

from jax_flash.cuda import sm80_plan, sm90_plan
from jax_flash.cuda.device import target
from jax_flash.cuda.layout import ceil_div
from jax_flash.cuda.tiling import Reach
from jax_flash.cuda.variant import Variant

# Splitting the keys pays only if each split has many.
_KEYS_WORTH_SPLITTING = 2048


def planner(variant: Variant) -> sm90_plan.HopperPlanner | sm80_plan.PortablePlanner:
    problem, layout = variant.problem, variant.layout
    if _suits_hopper(variant):
        return sm90_plan.HopperPlanner(
            target(),
            layout.sizes,
            variant.footprints,
            Reach.of(problem),
            has_plain_scores=problem.score is None and problem.dropout is None,
        )
    _, tile_map_heads = variant.tile_map_extent()
    itemsize = layout.query.dtype.itemsize
    is_fp8 = layout.key.dtype.itemsize == 1
    return sm80_plan.PortablePlanner(target(), layout.sizes, itemsize, tile_map_heads == 1, is_fp8)


def _suits_hopper(variant: Variant) -> bool:
    sizes = variant.layout.sizes
    tiles = sizes.examples * sizes.heads * ceil_div(sizes.rows, 128)
    is_decoding = sizes.rows <= sm80_plan.FEW_QUERIES or (
        tiles < target().multiprocessors / 3
        and sizes.columns >= max(_KEYS_WORTH_SPLITTING, 4 * sizes.rows)
    )
    return (
        target().has_wgmma
        and variant.layout.query.dtype.itemsize == 2
        and max(sizes.dims) <= sm90_plan.MAX_HEAD_DIM
        and variant.problem.paging is None
        and (variant.is_backward or not is_decoding)
    )
