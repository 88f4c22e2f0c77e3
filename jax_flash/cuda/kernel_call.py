"""Launches one attention kernel: the parameters that all of them share, and their tile map."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jax_flash.cuda import plan
from jax_flash.cuda.device import target
from jax_flash.cuda.launch import Result, TensorMap, launch
from jax_flash.cuda.layout import ceil_div
from jax_flash.cuda.variant import Constant, Variant, band_hooks, mask_hooks, needs_tile_map
from jax_flash.ir.expr import operands_used
from jax_flash.problem import Problem

_SWIZZLE_BYTES = 128
_NO_TENSOR = TensorMap(None, (), (), 0)
_TILE_MAP_THREADS = 128


def planner(variant: Variant) -> plan.Planner:
    problem = variant.problem
    is_plain = not any([problem.dropout, problem.band.lower, problem.segments])
    return plan.Planner(target(), variant.layout.sizes, variant.footprints, is_plain)


@dataclasses.dataclass(frozen=True)
class BackwardInputs:
    out_cotangent: Array
    terms: Array  # (..., padded rows, 3)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    variant: Variant
    tiling: plan.Tiling
    backward: BackwardInputs | None = None

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.variant.layout.sizes.rows, self.tiling.rows)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.variant.layout.sizes.columns, self.tiling.columns)

    def launch(
        self,
        name: str,
        order: Mapping[str, Any],
        params: Mapping[str, Any],
        constants: Mapping[str, Constant] | None = None,
    ) -> dict[Result, Array]:
        """Runs sm90/`name`.cuh, whose `Params` are the inputs, an `item_order`, then `params`."""
        threads = 128 * (self.tiling.warpgroups + 1)
        kernel = f"jax_flash_{name}"
        return launch(
            self.variant.source(f"sm90/{name}.cuh", kernel, self.tiling, threads, constants or {}),
            kernel,
            {"in": self._inputs(), "order": order, **params},
            blocks=min(int(order["units"]) * int(order["tiles"]), target().multiprocessors),
            threads=threads,
            shared_bytes=self.tiling.shared_bytes(self.variant.footprints),
        )

    def row_order(self, ticket: Result) -> dict[str, Any]:
        """For the kernels whose items are row tiles."""
        sizes = self.variant.layout.sizes
        units = sizes.examples * sizes.heads
        is_even = self.variant.problem.band.upper is None and not needs_tile_map(self.variant.problem)
        section = 1 if is_even else plan.section(target(), units, self.row_tiles, sizes.group)
        return item_order(ticket, units, self.row_tiles, section)

    def _inputs(self) -> dict[str, Any]:
        layout, tiling, backward = self.variant.layout, self.tiling, self.backward
        staged, _ = tiling.stage(self.variant.footprints)
        maps = [
            self._tensor_map(layout.score_operands[position].array, (1, 1, tiling.rows))
            for position in self.variant.tiled(staged)
        ]
        return {
            "query": self._source(layout.query, tiling.rows),
            "key": self._source(layout.key, tiling.columns),
            "value": self._source(layout.value, tiling.columns),
            "out_cotangent": self._source(backward.out_cotangent if backward else None, tiling.rows),
            "operand_maps": {"items": maps} if maps else {},
            "call": call_params(self.variant, self._tile_map()),
            "terms": backward.terms if backward else None,
            "padded_rows": np.int32(backward.terms.shape[-2] if backward else 0),
        }

    def _tensor_map(self, array: Array, box: tuple[int, int, int]) -> TensorMap:
        shape = (math.prod(array.shape[:-3]), *array.shape[-3:])
        return TensorMap(array, shape, (*box, _SWIZZLE_BYTES // array.dtype.itemsize), _SWIZZLE_BYTES)

    def _source(self, array: Array | None, positions: int) -> dict[str, Any]:
        batch = self.variant.layout.batch
        return {
            "map": _NO_TENSOR if array is None else self._tensor_map(array, (1, positions, 1)),
            "batch": batch.stride_params(batch.shape if array is None else array.shape),
        }

    def _tile_map(self) -> Array | None:
        problem, layout = self.variant.problem, self.variant.layout
        if not needs_tile_map(problem):
            return None
        visibility = Problem(
            layout.query.dtype,
            band=problem.band,
            segments=problem.segments,
            mask=problem.mask,
            query_padding=problem.query_padding,
            key_padding=problem.key_padding,
        )
        # Only the tile's sides matter, so all head dims share one kernel.
        tiling = plan.Tiling(plan.Makes.OUTPUT, 0, 0, self.tiling.rows, self.tiling.columns)
        variant = Variant(visibility, layout)
        hooks = band_hooks(problem) | mask_hooks(problem)
        batch_shape, heads = layout.extent(operands_used(*hooks.values()))
        words = 2 * ceil_div(self.column_tiles, 32)
        bits = Result((*batch_shape, heads, self.row_tiles, words), np.uint32, zeroed=True)
        name = "jax_flash_tile_map"
        return launch(
            variant.source("common/tile_map.cuh", name, tiling, _TILE_MAP_THREADS, {}),
            name,
            {"call": call_params(variant, bits), "batch": layout.batch.shape_params(batch_shape)},
            blocks=math.prod(bits.shape[:-1]) * ceil_div(self.column_tiles, _TILE_MAP_THREADS // 32),
            threads=_TILE_MAP_THREADS,
            shared_bytes=0,
        )[bits]


def call_params(variant: Variant, bits: Array | Result | None = None) -> dict[str, Any]:
    layout = variant.layout
    batch, sizes = layout.batch, layout.sizes
    map_shape = (*batch.shape, 1, 0, 0) if bits is None else bits.shape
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
            "bits": bits,
            "batch": batch.stride_params(map_shape),
            "heads": np.int32(map_shape[-3]),
        },
        "operands": {"items": operands} if operands else {},
    }


def new_ticket() -> Result:
    return Result((1,), np.uint32, zeroed=True)


def item_order(ticket: Result, units: int, tiles: int, section: int) -> dict[str, Any]:
    return {
        "ticket": ticket,
        "units": np.int32(units),
        "tiles": np.int32(tiles),
        "section": np.int32(section),
    }
