"""The work of one step, in both passes. All sums are at least float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_flash.core.operation import Placement
from jax_flash.core.passes import Backward, Forward
from jax_flash.core.primitive import bind
from jax_flash.problem import Cotangents, Saved
from jax_flash.ring.pairs import Description, Shard, Visitor, cut
from jax_flash.ring.route import Pair
from jax_flash.xla.forward_pass import Rows
from jax_flash.xla.scores import relative_weights, working_dtype


class QuerySums(NamedTuple):
    """The gradients that stay on their device."""

    query: Array
    row_term: Array
    # By position in `Shard.captured`.
    captured: dict[int, Array]


class KeySums(NamedTuple):
    """The gradients that follow the visitor."""

    key: Array
    value: Array


@dataclasses.dataclass(frozen=True)
class ForwardStep:
    description: Description
    placement: Placement
    shard: Shard

    def start(self) -> Rows:
        query, value = self.shard.inputs[:3:2]
        by_row = _zeros(query[..., 0])
        values = jnp.broadcast_to(by_row[..., None], (*by_row.shape, value.shape[-1]))
        return Rows(values, by_row.mT - jnp.inf, by_row.mT)

    def __call__(
        self, pairs: Sequence[Pair], visitor: Visitor, rows: Rows, sums: None = None
    ) -> tuple[Rows, None]:
        for pair in pairs:
            rows = self._merge(pair, visitor, rows)
        return rows, None

    def _merge(self, pair: Pair, visitor: Visitor, rows: Rows) -> Rows:
        """Maxima and sums stay apart, as one log-sum-exp would lose rows of huge scores."""
        description, axes = self.description, (-3, -1, -1)
        problem, inputs = description.pair_problem, description.inputs(self.shard, visitor, pair)
        part = bind(Forward(problem, for_backward=False), self.placement, inputs)
        old = Rows(*(description.rows(x, pair, axis) for x, axis in zip(rows, axes, strict=True)))
        row_max = jnp.maximum(old.row_max, part.row_max)
        decay = relative_weights(problem.scale, old.row_max, row_max)
        added = relative_weights(problem.scale, part.row_max, row_max) * part.row_sum
        values = decay.mT[..., None] * old.weighted_values + added.mT[..., None] * part.out
        new = values, row_max, decay * old.row_sum + added
        return Rows(*(_put(*x, pair.query_start) for x in zip(rows, new, axes, strict=True)))


@dataclasses.dataclass(frozen=True)
class BackwardStep:
    description: Description
    placement: Placement
    shard: Shard
    # Of whole rows, so each pair's gradients are plain terms of the total.
    saved: Saved
    cotangents: Cotangents
    # The positions of the operands, and of the captured arrays, that need gradients.
    wanted_operands: tuple[int, ...] = ()
    wanted_captured: tuple[int, ...] = ()

    def start(self) -> tuple[QuerySums, KeySums]:
        query, key, value = map(_zeros, self.shard.inputs[:3])
        captured = {i: _zeros(self.shard.captured[i]) for i in self.wanted_captured}
        return QuerySums(query, _zeros(self.saved.row_max), captured), KeySums(key, value)

    def __call__(
        self, pairs: Sequence[Pair], visitor: Visitor, resident: QuerySums, sums: KeySums
    ) -> tuple[QuerySums, KeySums]:
        parts = []
        for pair in pairs:
            resident, part = self._pull_back(pair, visitor, resident)
            parts.append(part)
        # The sums are in transit. Adding to them early would make the later pairs wait.
        sums, parts = lax.optimization_barrier((sums, parts))
        for pair, part in zip(pairs, parts, strict=True):
            sums = KeySums(*(_add(*x, pair.key_start) for x in zip(sums, part, strict=True)))
        return resident, sums

    def _pull_back(
        self, pair: Pair, visitor: Visitor, sums: QuerySums
    ) -> tuple[QuerySums, KeySums]:
        def inputs_from(wanted: dict[int, Array]) -> tuple[tuple[Array, ...], Any]:
            captured = tuple(wanted.get(i, x) for i, x in enumerate(self.shard.captured))
            inputs = self.description.inputs(self.shard._replace(captured=captured), visitor, pair)
            return tuple(inputs.score_operands[i] for i in self.wanted_operands), inputs

        def rows(arrays: Sequence[Array | None], *axes: int) -> list[Any]:
            return [self.description.rows(x, pair, a) for x, a in zip(arrays, axes, strict=True)]

        wanted = {i: self.shard.captured[i] for i in self.wanted_captured}
        _, to_captured, inputs = jax.vjp(inputs_from, wanted, has_aux=True)
        saved = Saved(*rows(self.saved, -3, -3, -1, -1))
        cotangents = Cotangents(*rows(self.cotangents, -3, -1, -1))
        operation = Backward(self.description.pair_problem, self.wanted_operands)
        gradients = bind(operation, self.placement, (inputs, saved, cotangents))
        (captured,) = to_captured(gradients.score_operands)
        sums = QuerySums(
            _add(sums.query, gradients.query, pair.query_start),
            _put(sums.row_term, gradients.row_term, -1, pair.query_start),
            {i: total + captured[i].astype(total.dtype) for i, total in sums.captured.items()},
        )
        return sums, KeySums(gradients.key, gradients.value)


def _zeros(like: Any) -> Array:
    return jnp.zeros_like(like, working_dtype(like.dtype))


def _put(whole: Array, chunk: Array, axis: int, start: Array) -> Array:
    if chunk.shape == whole.shape:
        return chunk
    return lax.dynamic_update_slice_in_dim(whole, chunk, start, axis, allow_negative_indices=False)


def _add(whole: Array, chunk: Array, start: Array) -> Array:
    total = cut(whole, start, chunk.shape[-3], -3) + chunk.astype(whole.dtype)
    return _put(whole, total, -3, start)
