"""What one kernel evaluates of a problem: its hooks, and the operands that they read."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from jax_flash.cuda.layout import Layout, Operand
from jax_flash.cuda.tiling import Constant, Footprint
from jax_flash.ir.dependence import functions_of_distance
from jax_flash.ir.expr import Expr, literal, node, operands_used, walk
from jax_flash.problem import Problem, keeps_rounded

_INPUT = node("input", np.float32)
_TRUE, _FALSE = literal(True, bool), literal(False, bool)
_ZERO, _ONE = literal(0, np.float32), literal(1, np.float32)
_NO_INDEX = literal(0, np.int32)
_LOWEST, _HIGHEST = literal(-(2**31), np.int32), literal(2**31 - 1, np.int32)


@dataclasses.dataclass(frozen=True)
class Variant:
    """A hook is a function that the kernels call. One that the problem lacks is a constant."""

    problem: Problem
    layout: Layout
    is_backward: bool = False
    # For an operand's gradient: where the score reads it, and the derivative there.
    site: tuple[Expr, Expr] | None = None

    def with_problem(self, problem: Problem) -> Variant:
        return dataclasses.replace(self, problem=problem)

    @functools.cached_property
    def band_hooks(self) -> dict[str, Expr]:
        band = self.problem.band
        return {
            "band_lower": band.lower or _LOWEST,
            "band_upper": band.upper or _HIGHEST,
            "query_length": band.query_length or _HIGHEST,
            "key_length": band.key_length or _HIGHEST,
        }

    @functools.cached_property
    def mask_hooks(self) -> dict[str, Expr]:
        """Evaluated for every score of a partial tile."""
        problem, segments = self.problem, self.problem.segments
        return {
            "mask_allows": problem.mask or _TRUE,
            "query_segment": segments.query_id if segments else _NO_INDEX,
            "key_segment": segments.key_id if segments else _NO_INDEX,
            "is_padding_query": problem.query_padding or _FALSE,
            "is_padding_key": problem.key_padding or _FALSE,
        }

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
            **self.band_hooks,
            **self.mask_hooks,
            **self.pair_hooks,
            "dropout_boost": problem.dropout.boost if problem.dropout else _ONE,
            "sink_logit": problem.sink or _ZERO,
            "key_slot": problem.paging.slot if problem.paging else _NO_INDEX,
            "gradient_index": index[0] if index else _NO_INDEX,
        }

    @property
    def epilogue(self) -> Expr:
        return self.problem.epilogue.value if self.problem.epilogue else _INPUT

    @property
    def needs_tile_map(self) -> bool:
        problem = self.problem
        return any([problem.mask, problem.segments, problem.query_padding, problem.key_padding])

    def tile_map_extent(self) -> tuple[tuple[int, ...], int]:
        """The batch shape and the heads over which visibility varies."""
        return self.layout.extent(operands_used(*(self.band_hooks | self.mask_hooks).values()))

    def visibility(self) -> Variant:
        """With only what hides keys."""
        problem = self.problem
        hidden = Problem(
            self.layout.query.dtype,
            band=problem.band,
            segments=problem.segments,
            mask=problem.mask,
            query_padding=problem.query_padding,
            key_padding=problem.key_padding,
        )
        return Variant(hidden, self.layout)

    @functools.cached_property
    def by_distance(self) -> dict[int, Expr]:
        """The tables whose one lookup finds the same word all along each diagonal, and that."""
        sites = [expr for expr in walk(*self._per_score) if expr.op == "lookup"]
        tables = [site.detail for site in sites]
        return {
            site.detail: site
            for site in sites
            if tables.count(site.detail) == 1
            and site.dtype.itemsize == 4
            and site in functions_of_distance(site)
            and not self._reads_vectors(site)
            and all(expr.op != "input" for expr in walk(site))
        }

    @functools.cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        """Of the operands that are read beside the scores."""
        diagonals = set(self.by_distance.values())
        exprs = walk(*self._per_score, stop=diagonals.__contains__)
        used = {expr.detail for expr in exprs if expr.op == "read" or expr in diagonals}
        return tuple(
            Footprint(position, x.rows > 1, x.columns > 1, x.array.dtype.itemsize, x.entries > 0)
            for position, x in enumerate(self.layout.score_operands)
            if position in used
        )

    @property
    def has_steady_slope(self) -> bool:
        """Whether the slope is one number for each example, and so can multiply finished sums."""
        slope = self.pair_hooks["score_slope"]
        return (
            not self._varies_in_a_tile(slope) and self.layout.extent(operands_used(slope))[1] == 1
        )

    def sums_with_keys(self, site: tuple[Expr, Expr]) -> bool:
        """Whether Hopper's kernel for the keys' gradient can make this gradient in passing."""
        lookup, partial = site
        is_steady = self.has_steady_slope and not self._varies_in_a_tile(partial)
        return is_steady and lookup.detail in self.by_distance

    def operands(self) -> list[tuple[Operand, bool]]:
        """Each operand in the kernel's numbering, and whether it is read."""
        of_scores = operands_used(*self.score_hooks.values())
        of_output = operands_used(self.epilogue)
        return [
            *((x, i in of_scores) for i, x in enumerate(self.layout.score_operands)),
            *((x, i in of_output) for i, x in enumerate(self.layout.output_operands)),
        ]

    def constants(self) -> dict[str, Constant]:
        problem, layout = self.problem, self.layout
        return {
            "kBatchRank": len(layout.batch.runs),
            "kScoreOperands": len(layout.score_operands),
            "kOperands": len(layout.score_operands) + len(layout.output_operands),
            "kIsBackward": self.is_backward,
            "kIsPaged": problem.paging is not None,
            "kHasLower": problem.band.lower is not None,
            "kHasUpper": problem.band.upper is not None,
            "kHasQueryPadding": any([problem.band.query_length, problem.query_padding]),
            "kHasKeyPadding": any([problem.band.key_length, problem.key_padding]),
            "kHasMask": problem.mask is not None,
            "kHasTileMap": self.needs_tile_map,
            "kHasScore": problem.score is not None,
            "kHasDropout": problem.dropout is not None,
            "kHasSink": problem.sink is not None,
            "kOutIsRounded": not keeps_rounded(problem, layout.query.dtype),
            "kSlopeVaries": self._varies_in_a_tile(self.pair_hooks["score_slope"]),
            "kSlopeIsSteady": self.has_steady_slope,
            "kGradientOperand": self.site[0].detail if self.site else -1,
            "kPartialVaries": self._varies_in_a_tile(self.pair_hooks["score_partial"]),
        }

    @property
    def _per_score(self) -> list[Expr]:
        return [*self.pair_hooks.values(), *self.mask_hooks.values()]

    def _reads_vectors(self, root: Expr) -> bool:
        """Whether it reads an operand that varies by row or by column."""
        operands = [self.layout.score_operands[position] for position in operands_used(root)]
        return any(x.rows > 1 or x.columns > 1 for x in operands)

    def _varies_in_a_tile(self, root: Expr) -> bool:
        return self._reads_vectors(root) or any(
            expr.op in ("input", "row", "column") for expr in walk(root)
        )
