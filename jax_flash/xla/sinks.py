"""How a sink joins the statistics of a row, which are (*B, N, T)."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jax_flash.problem import Inputs, Problem


def sink_logit(problem: Problem, inputs: Inputs, like: Array) -> Array:
    assert problem.sink is not None
    return inputs.score_operands[problem.sink.detail][..., 0].astype(like.dtype)


def sink_term(problem: Problem, inputs: Inputs, row_max: Array) -> Array:
    """The sink's part of the denominator: infinite if it dwarfs the keys, or there are none."""
    logit = sink_logit(problem, inputs, row_max)
    gap = jnp.where(logit == -jnp.inf, -jnp.inf, logit - problem.scale * row_max)
    overflows = gap > jnp.log(jnp.finfo(gap.dtype).max) - 1
    # The inner `where` keeps derivatives finite.
    return jnp.where(overflows, jnp.inf, jnp.exp(jnp.where(overflows, 0, gap)))


def denominator(problem: Problem, inputs: Inputs, row_max: Array, row_sum: Array) -> Array:
    return row_sum if problem.sink is None else row_sum + sink_term(problem, inputs, row_max)


def reciprocal(denominator: Array) -> Array:
    """0 for a row with no visible key."""
    empty = denominator == 0
    return jnp.where(empty, 0, 1 / jnp.where(empty, 1, denominator))
