"""Launches kernels: the parameters that all of them share, and the tile map that they walk."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_flash.cuda import schedule
from jax_flash.cuda.device import target
from jax_flash.cuda.launch import Result, TensorMap, launch
from jax_flash.cuda.layout import ceil_div, sequence_params
from jax_flash.cuda.schedule import Order
from jax_flash.cuda.source import kernel_source
from jax_flash.cuda.tiling import Constant, Tiles, Tiling
from jax_flash.cuda.variant import Variant

logger = logging.getLogger("jax_flash")

_SWIZZLE_BYTES = 128
_TILE_MAP_WARPS = 4


def launch_header(
    header: str,
    variant: Variant,
    tiles: Tiles,
    params: Mapping[str, Any],
    constants: Mapping[str, Constant] | None = None,
    *,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
) -> dict[Result, Array]:
    """Runs a header such as "sm90/forward", specialised for the variant."""
    name = "jax_flash_" + header.removeprefix("common/").replace("/", "_")
    source = kernel_source(header, name, variant, tiles, {"kThreads": threads, **(constants or {})})
    return launch(source, name, params, blocks=blocks, threads=threads, shared_bytes=shared_bytes)


def call_params(variant: Variant, tile_map: Array | Result | None = None) -> dict[str, Any]:
    batch, sizes = variant.layout.batch, variant.layout.sizes
    map_shape = (*batch.shape, 1, 0, 0) if tile_map is None else tile_map.shape
    operands = [x.params(batch, used=used) for x, used in variant.operands()]
    return {
        "batch": batch.shape_params(batch.shape),
        "examples": batch.stride_params(batch.shape),
        "heads": np.int32(sizes.heads),
        "group": np.int32(sizes.group),
        "rows": np.int32(sizes.rows),
        "columns": np.int32(sizes.columns),
        "scale": np.float32(variant.problem.scale),
        "map": {
            "bits": tile_map,
            "batch": batch.stride_params(map_shape),
            "heads": np.int32(map_shape[-3]),
        },
        "operands": _array_params(operands),
    }


def int_params(numbers: NamedTuple) -> dict[str, Any]:
    return {name: np.int32(value) for name, value in numbers._asdict().items()}


@dataclasses.dataclass(frozen=True)
class BackwardInputs:
    out_cotangent: Array
    terms: Array  # (..., padded rows, 3)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """An attention kernel of either family."""

    variant: Variant
    tiling: Tiling
    backward: BackwardInputs | None = None

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.variant.layout.sizes.rows, self.tiling.rows)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.variant.layout.sizes.columns, self.tiling.columns)

    @property
    def is_hopper(self) -> bool:
        return self.tiling.family == "sm90"

    def launch(
        self,
        name: str,
        order: Order,
        params: Mapping[str, Any],
        constants: Mapping[str, Constant] | None = None,
        ticket: Result | None = None,
    ) -> dict[Result, Array]:
        """Runs a kernel whose `Params` are the inputs, the order, and then `params`."""
        logger.debug("%s runs with %s and %s", name, self.tiling, order)
        blocks = _within_a_grid(order.units * order.tiles * self.tiling.slices, name)
        if self.is_hopper:
            # These blocks stay, and draw one item after another.
            blocks = min(blocks, target().multiprocessors)
            ticket = ticket or Result((1,), np.uint32, zeroed=True)
        return launch_header(
            f"{self.tiling.family}/{name}",
            self.variant,
            self.tiling,
            {"in": self._inputs(), "order": {"ticket": ticket, **int_params(order)}, **params},
            constants,
            blocks=blocks,
            threads=self.tiling.threads,
            shared_bytes=self.tiling.shared_bytes,
        )

    def row_order(self, splits: int = 1) -> Order:
        """For the kernels whose items are row tiles."""
        sizes, tiling = self.variant.layout.sizes, self.tiling
        units = sizes.examples * splits * sizes.heads // tiling.pack
        if self.variant.problem.band.upper is None and not self.variant.needs_tile_map:
            return Order.in_sections(units, self.row_tiles, 1)
        section = schedule.section(target(), tiling, self.row_tiles, least=sizes.group)
        return Order.in_sections(units, self.row_tiles, section)

    def _inputs(self) -> dict[str, Any]:
        layout, tiling, backward = self.variant.layout, self.tiling, self.backward
        operand_maps = [
            tensor_map(layout.score_operands[operand.position].array, (1, 1, tiling.rows))
            for operand in tiling.staged()
            if operand.is_pairwise
        ]
        return {
            "query": self._source(layout.query, tiling.rows),
            "key": self._source(layout.key, tiling.columns),
            "value": self._source(layout.value, tiling.columns),
            "out_cotangent": self._source(
                backward.out_cotangent if backward else None, tiling.rows
            ),
            **({"operand_maps": _array_params(operand_maps)} if self.is_hopper else {}),
            "call": call_params(self.variant, self._tile_map()),
            "terms": backward.terms if backward else None,
            "padded_rows": np.int32(backward.terms.shape[-2] if backward else 0),
        }

    def _source(self, array: Array | None, positions: int) -> dict[str, Any]:
        layout = self.variant.layout
        shape = (layout.query if array is None else array).shape
        batch = {"batch": layout.batch.stride_params(shape)}
        if self.is_hopper:
            return {"map": tensor_map(array, (1, positions, 1)), **batch}
        return {"data": array, "shape": sequence_params(*shape[-3:]), **batch}

    def _tile_map(self) -> Array | None:
        if not self.variant.needs_tile_map:
            return None
        batch_shape, heads = self.variant.tile_map_extent()
        words = 2 * ceil_div(self.column_tiles, 32)
        bits = Result((*batch_shape, heads, self.row_tiles, words), np.uint32, zeroed=True)
        variant = self.variant.visibility()
        blocks = math.prod(bits.shape[:-1]) * ceil_div(self.column_tiles, _TILE_MAP_WARPS)
        return launch_header(
            "common/tile_map",
            variant,
            Tiles(rows=self.tiling.rows, columns=self.tiling.columns),
            {
                "call": call_params(variant, bits),
                "batch": variant.layout.batch.shape_params(batch_shape),
            },
            blocks=_within_a_grid(blocks, "tile_map"),
            threads=32 * _TILE_MAP_WARPS,
        )[bits]


def _within_a_grid(items: int, name: str) -> int:
    """Only what grows with T x S can be this many: a tile map, or a table's gradient."""
    if items >= 2**31:
        raise ValueError(
            f"This call needs {items} items of the {name} kernel, and the limit is 2^31 - 1. "
            "Use fewer examples or tokens in one call."
        )
    return items


def _array_params(items: list[Any]) -> dict[str, Any]:
    return {"items": items} if items else {}


def tensor_map(array: Array | Result | None, box: tuple[int, int, int]) -> TensorMap:
    if array is None:
        return TensorMap(None, (), (), 0)
    shape = (math.prod(array.shape[:-3]), *array.shape[-3:])
    return TensorMap(
        array, shape, (*box, _SWIZZLE_BYTES // np.dtype(array.dtype).itemsize), _SWIZZLE_BYTES
    )
