"""Describes a call once, for every pair of a chunk of queries and a chunk of keys.

Positions and segment ids are operands, so all pairs share one problem, and one kernel.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.arguments import Options
from jax_flash.core.sharding import place
from jax_flash.describe import describe
from jax_flash.draft import make_draft
from jax_flash.ir.captures import AnyArray
from jax_flash.ir.placement import vary, varying_axes
from jax_flash.problem import Inputs, Problem
from jax_flash.ring.route import Pair
from jax_flash.xla.scores import working_dtype


class Shard(NamedTuple):
    """One device's arrays."""

    # Its operands are the first pair's. They hold the sink, and show which ones are perturbed.
    inputs: Inputs
    query_ids: Array | None
    key_ids: Array | None
    # All else that operands are computed from: lengths, the dropout key, the arrays of mods.
    captured: tuple[AnyArray, ...]

    @property
    def visitor(self) -> Visitor:
        return Visitor(self.inputs.key, self.inputs.value, self.key_ids)


class Visitor(NamedTuple):
    """What goes around the ring."""

    key: Array
    value: Array
    ids: Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    problem: Problem
    # The lengths of one chunk.
    queries: int
    keys: int
    # The jaxpr from `Shard.captured`, and a pair's origins and ids, to the pair's operands.
    operands: Any

    @property
    def pair_problem(self) -> Problem:
        """The sink and the rounding come once, after all pairs."""
        unrounded = working_dtype(self.problem.out_dtype)
        return dataclasses.replace(
            self.problem, out_dtype=unrounded, sink=None, has_other_keys=True
        )

    def rows(self, array: Any, pair: Pair, axis: int) -> Any:
        """The pair's chunk of an array with an axis of queries, or of None."""
        return cut(array, pair.query_start, self.queries, axis)

    def inputs(self, shard: Shard, visitor: Visitor, pair: Pair) -> Inputs:
        ids = self.rows(shard.query_ids, pair, -1), cut(visitor.ids, pair.key_start, self.keys, -1)
        given = jax.tree.leaves((shard.captured, pair.query_origin, pair.key_origin, ids))
        typed = zip(given, self.operands.invars, strict=True)
        arguments = (vary(array, varying_axes(variable.aval)) for array, variable in typed)
        inputs = Inputs(
            self.rows(shard.inputs.query, pair, -3),
            cut(visitor.key, pair.key_start, self.keys, -3),
            cut(visitor.value, pair.key_start, self.keys, -3),
            tuple(jax.core.eval_jaxpr(self.operands, (), *arguments)),
        )
        return place(inputs, None)[0]


def describe_pairs(
    query: Array,
    key: Array,
    value: Array,
    options: Options,
    chunks: int,
    ring_axes: frozenset[str] = frozenset(),
) -> tuple[Description, Shard]:
    """Takes inputs with a batch axis, checked options, and the ring's axes if types track them."""
    queries, keys = query.shape[-3] // chunks, key.shape[-3] // chunks
    first = cut(query, 0, queries, -3), cut(key, 0, keys, -3), cut(value, 0, keys, -3)
    varying = ring_axes.union(*(varying_axes(jax.typeof(array)) for array in first))

    # The draft names arrays by identity, so each pair can put its own in place of these.
    origins = vary(jnp.zeros((), np.int32), varying), vary(jnp.zeros((), np.int32), varying)
    query_ids = key_ids = first_ids = None
    if options.segment_ids is not None:
        query_ids = vary(_ids_of_each_token(options.segment_ids[0], query), varying)
        key_ids = vary(_ids_of_each_token(options.segment_ids[1], key), varying)
        first_ids = jnp.copy(cut(query_ids, 0, queries, -1)), jnp.copy(cut(key_ids, 0, keys, -1))
    stand_ins = [*origins, *(first_ids or ())]
    options = dataclasses.replace(options, segment_ids=first_ids)
    draft, arrays = make_draft(
        first[0], first[2], options, origins=origins, unfolded_axes=ring_axes
    )
    # Casting here sums a shared array's gradient over the devices once, and not at every step.
    arrays = [vary(array, varying) if isinstance(array, Array) else array for array in arrays]

    problems = []

    def operands(*given: Array) -> tuple[Array, ...]:
        own = dict(zip(map(id, stand_ins), given, strict=True))
        problem, inputs = describe(draft, [own.get(id(array), array) for array in arrays], *first)
        problems.append(problem)
        return inputs.score_operands

    # Tracing also finds the arrays that a mod's opaque operations close over.
    closed = jax.make_jaxpr(operands)(*stand_ins)
    first_operands = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *stand_ins)
    inputs, _ = place(Inputs(query, key, value, tuple(first_operands)), None)
    inputs = jax.tree.map(lambda array: vary(array, varying), inputs)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars + closed.jaxpr.invars)
    shard = Shard(inputs, query_ids, key_ids, tuple(closed.consts))
    return Description(problems[0], queries, keys, jaxpr), shard


def cut(array: Any, start: Any, length: int, axis: int) -> Any:
    if array is None or array.shape[axis] == length:
        return array
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def _ids_of_each_token(ids: AnyArray, tokens: Array) -> Array:
    array = jnp.asarray(ids)
    if isinstance(ids, np.ndarray) and not np.array_equal(ids, ids.astype(array.dtype)):
        raise ValueError(
            f"`segment_ids` travel between devices as {array.dtype}, which cannot hold these. Use "
            "smaller ids, or turn `jax_enable_x64` on."
        )
    return jnp.broadcast_to(array, (*array.shape[:-1], tokens.shape[-3]))
