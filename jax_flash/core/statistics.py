"""What follows from the statistics of each row, on any backend. Rows are (*B, N, T)."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jax_flash.problem import Inputs, Outputs, Problem, Saved
from jax_flash.xla import sinks


def log_sum_exp(problem: Problem, inputs: Inputs, row_max: Array, row_sum: Array) -> Array:
    # The inner `where`s keep derivatives finite in rows with no key.
    empty = row_sum == 0
    keys = problem.scale * row_max + jnp.log(jnp.where(empty, 1, row_sum))
    if problem.sink is None:
        return jnp.where(empty, -jnp.inf, keys)
    logit = sinks.sink_logit(problem, inputs, keys)
    return jnp.where(empty, logit, jnp.logaddexp(jnp.where(empty, 0, keys), logit))


def save(problem: Problem, inputs: Inputs, outputs: Outputs) -> Saved:
    return Saved(
        outputs.out if outputs.rounded is None else outputs.rounded,
        outputs.remainder,
        outputs.row_max,
        sinks.denominator(problem, inputs, outputs.row_max, outputs.row_sum),
    )


def sink_gradient(
    problem: Problem,
    inputs: Inputs,
    saved: Saved,
    row_term: Array,
    residual_cotangent: Array | None,
) -> Array:
    """In the shape and dtype of the sink's operand."""
    assert problem.sink is not None
    term = sinks.sink_term(problem, inputs, saved.row_max)
    alone = term == jnp.inf
    weight = jnp.where(alone, 1, jnp.where(alone, 0, term) * sinks.reciprocal(saved.denominator))
    pull = -row_term if residual_cotangent is None else residual_cotangent - row_term
    return sum_like(inputs.score_operands[problem.sink.detail], (weight * pull)[..., None])


def sum_like(primal: Array, gradient: Array) -> Array:
    """Sums a gradient over the axes along which its primal was broadcast."""
    axes = tuple(axis for axis, size in enumerate(primal.shape) if size != gradient.shape[axis])
    return (gradient.sum(axes, keepdims=True) if axes else gradient).astype(primal.dtype)
