"""Writes the source that specialises a kernel: constants, operand traits and the hooks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from jax_flash.cuda import wgmma
from jax_flash.cuda.layout import Layout, Operand
from jax_flash.cuda.plan import Footprint, Makes, Tiling
from jax_flash.cuda.translate import translate
from jax_flash.ir.expr import Expr, literal, node, operands_used, walk
from jax_flash.problem import Problem

FLOAT_FORMATS = {
    "float32": "Float32",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float8_e4m3fn": "Float8E4M3",
    "float8_e5m2": "Float8E5M2",
}
FORMATS = FLOAT_FORMATS | {
    "bool": "Native<unsigned char, bool>",
    "int8": "Native<signed char, int>",
    "uint8": "Native<unsigned char, unsigned>",
    "int16": "Native<short, int>",
    "uint16": "Native<unsigned short, unsigned>",
    "int32": "Native<int>",
    "uint32": "Native<unsigned>",
}

_INPUT = node("input", np.float32)
_TRUE, _FALSE = literal(True, bool), literal(False, bool)
_ZERO, _ONE = literal(0, np.float32), literal(1, np.float32)
_NO_ID = literal(0, np.int32)
_LOWEST, _HIGHEST = literal(-(2**31), np.int32), literal(2**31 - 1, np.int32)

Constant = bool | int | str


def band_hooks(problem: Problem) -> dict[str, Expr]:
    band = problem.band
    return {
        "band_lower": band.lower or _LOWEST,
        "band_upper": band.upper or _HIGHEST,
        "query_length": band.query_length or _HIGHEST,
        "key_length": band.key_length or _HIGHEST,
    }


def mask_hooks(problem: Problem) -> dict[str, Expr]:
    segments = problem.segments
    return {
        "mask_allows": problem.mask or _TRUE,
        "query_segment": segments.query_id if segments else _NO_ID,
        "key_segment": segments.key_id if segments else _NO_ID,
        "is_padding_query": problem.query_padding or _FALSE,
        "is_padding_key": problem.key_padding or _FALSE,
    }


def needs_tile_map(problem: Problem) -> bool:
    return any([problem.mask, problem.segments, problem.query_padding, problem.key_padding])


@dataclasses.dataclass(frozen=True)
class Variant:
    """What one kernel evaluates of a problem."""

    problem: Problem
    layout: Layout
    is_backward: bool = False
    # For an operand's gradient: where the score reads it, and the derivative there.
    site: tuple[Expr, Expr] | None = None

    @functools.cached_property
    def pair_hooks(self) -> dict[str, Expr]:
        """Evaluated for every score."""
        score, dropout = self.problem.score, self.problem.dropout
        return {
            "score_value": score.value if score else _INPUT,
            "score_slope": score.slope if score and self.is_backward else _ONE,
            "score_partial": self.site[1] if self.site else _ONE,
            "dropout_keeps": dropout.keep if dropout else _TRUE,
        }

    @functools.cached_property
    def score_hooks(self) -> dict[str, Expr]:
        """All that read the score operands."""
        problem, index = self.problem, self.site[0].args if self.site else ()
        return {
            **band_hooks(problem),
            **mask_hooks(problem),
            **self.pair_hooks,
            "dropout_boost": problem.dropout.boost if problem.dropout else _ONE,
            "sink_logit": problem.sink or _ZERO,
            "gradient_index": index[0] if index else _NO_ID,
        }

    @property
    def epilogue(self) -> Expr:
        return self.problem.epilogue.value if self.problem.epilogue else _INPUT

    @functools.cached_property
    def footprints(self) -> dict[int, Footprint]:
        """Of the operands that the consumers read while they work on scores."""
        used = operands_used(*self.pair_hooks.values(), *mask_hooks(self.problem).values())
        return {
            position: Footprint(x.rows > 1, x.columns > 1, x.array.dtype.itemsize)
            for position, x in enumerate(self.layout.score_operands)
            if position in used and not x.entries
        }

    def operands(self) -> list[tuple[Operand, bool]]:
        """Each operand in the kernel's numbering, and whether it is read."""
        of_scores = operands_used(*self.score_hooks.values())
        of_output = operands_used(self.epilogue)
        return [
            *((x, i in of_scores) for i, x in enumerate(self.layout.score_operands)),
            *((x, i in of_output) for i, x in enumerate(self.layout.output_operands)),
        ]

    def tiled(self, staged: Iterable[int]) -> list[int]:
        """Which of the staged operands arrive as tiles, by a tensor map."""
        return [i for i in staged if self.layout.score_operands[i].is_pairwise]

    def source(
        self, header: str, name: str, tiling: Tiling, threads: int, extra: Mapping[str, Constant]
    ) -> str:
        uses_wgmma = header.startswith("sm90/")
        offsets, stage_bytes = tiling.stage(self.footprints if uses_wgmma else {})
        constants = {**self._constants(), **_tiling_constants(tiling), "kThreads": threads}
        if uses_wgmma:
            constants |= self._hopper_constants(tiling, offsets, stage_bytes)
        dtype = self.layout.query.dtype
        streamed = tiling.rows if tiling.holds_keys else tiling.columns
        widths = {streamed, tiling.key_dim, tiling.value_dim, min(tiling.key_dim, 64)}
        hooks = {**self.score_hooks, "epilogue_value": self.epilogue}
        return "\n".join(
            [
                '#include "common/types.cuh"',
                "namespace jax_flash {",
                f"using Element = {FORMATS[dtype.name]};",
                f"using Output = {FORMATS[self.problem.out_dtype.name]};",
                *(_declare(key, value) for key, value in {**constants, **extra}.items()),
                *self._traits(offsets),
                *(translate(hook, expr) for hook, expr in hooks.items()),
                *(wgmma.overloads(dtype, width) for width in sorted(widths) if uses_wgmma),
                "}",
                f'#include "{header}"',
                "using jax_flash::Params;",
                f'extern "C" __global__ void __launch_bounds__({threads}, 1)',
                f"{name}(const __grid_constant__ Params p) {{ jax_flash::run(p); }}",
            ]
        )

    def _constants(self) -> dict[str, Constant]:
        problem, layout = self.problem, self.layout
        return {
            "kBatchRank": len(layout.batch.runs),
            "kScoreOperands": len(layout.score_operands),
            "kOperands": len(layout.score_operands) + len(layout.output_operands),
            "kIsBackward": self.is_backward,
            "kHasLower": problem.band.lower is not None,
            "kHasUpper": problem.band.upper is not None,
            "kHasQueryPadding": any([problem.band.query_length, problem.query_padding]),
            "kHasKeyPadding": any([problem.band.key_length, problem.key_padding]),
            "kHasMask": problem.mask is not None,
            "kHasTileMap": needs_tile_map(problem),
            "kHasScore": problem.score is not None,
            "kHasDropout": problem.dropout is not None,
            "kHasSink": problem.sink is not None,
            "kSlopeVaries": self._varies_in_a_tile(self.pair_hooks["score_slope"]),
            "kPartialVaries": self._varies_in_a_tile(self.pair_hooks["score_partial"]),
        }

    def _hopper_constants(
        self, tiling: Tiling, offsets: Mapping[int, int], stage_bytes: int
    ) -> dict[str, Constant]:
        # Between them they hold all of the registers that the block starts with.
        producer, consumer = {2: (40, 232), 3: (32, 160)}[tiling.warpgroups]
        if tiling.holds_keys:
            producer, consumer = 24, 240
        return {
            "kWarpgroups": tiling.warpgroups,
            "kProducerRegisters": producer,
            "kConsumerRegisters": consumer,
            "kSharedBytes": tiling.shared_bytes(self.footprints),
            "kHeldStages": tiling.held_stages,
            "kStreamStages": tiling.stream_stages,
            "kShareStages": tiling.share_stages,
            "kOperandStages": tiling.operand_stages if offsets else 0,
            "kOperandStageBytes": stage_bytes,
            "kOperandTiles": len(self.tiled(offsets)),
            "kBorrowsTransposers": tiling.borrows_transposers,
            "kTuning": tiling.tuning,
        }

    def _varies_in_a_tile(self, root: Expr) -> bool:
        operands = [self.layout.score_operands[position] for position in operands_used(root)]
        return any(x.rows > 1 or x.columns > 1 for x in operands) or any(
            expr.op in ("input", "row", "column") for expr in walk(root)
        )

    def _traits(self, offsets: Mapping[int, int]) -> list[str]:
        always_read = operands_used(*self.pair_hooks.values())
        tiled, lines = self.tiled(offsets), []
        for position, (operand, used) in enumerate(self.operands()):
            kind = [
                used and operand.rows > 1,
                used and operand.columns > 1,
                used and operand.rows_are_outer and operand.columns % 2 == 0,
                position not in always_read,
                offsets.get(position, -1),
                tiled.index(position) if position in tiled else -1,
            ]
            lines.append(
                f"template <> struct OperandTraits<{position}> {{ "
                f"using Format = {FORMATS[operand.array.dtype.name] if used else 'Float32'}; "
                f"static constexpr OperandKind kKind = {{{', '.join(map(_spell, kind))}}}; }};"
            )
        return lines


def _tiling_constants(tiling: Tiling) -> dict[str, Constant]:
    return {
        "kKeyDim": tiling.key_dim,
        "kValueDim": tiling.value_dim,
        "kTileRows": tiling.rows,
        "kTileColumns": tiling.columns,
        "kMakesQueries": Makes.QUERIES in tiling.makes,
        "kMakesKeys": Makes.KEYS in tiling.makes,
        "kMakesValues": Makes.VALUES in tiling.makes,
    }


def _spell(value: Constant) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _declare(name: str, value: Constant) -> str:
    return f"inline constexpr auto {name} = {_spell(value)};"
