"""The arithmetic on one tile that both passes share.

Within a tile, heads come before rows, and everything is at least float32.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.problem import Inputs, Problem
from jax_flash.xla import paging, visibility
from jax_flash.xla.grid import Grid
from jax_flash.xla.tiling import Span, Tile, cut

# The logarithm of a weight that no lag of the row maximum can reach.
_LOG_WEIGHT_LIMIT = 8.0


def working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def load(array: Array, spans: tuple[Span, ...], real: Array | None = None) -> Array:
    """A block of a (*B, length, heads, dim) array, with zeros where it is not `real`."""
    block = cut(array, spans).astype(working_dtype(array.dtype)).swapaxes(-3, -2)
    return block if real is None else jnp.where(real, block, 0)


def _grouped(by_head: Array, key_heads: int) -> Array:
    """Stacks the rows of the query heads that share a key head."""
    return by_head.reshape(*by_head.shape[:-3], key_heads, -1, by_head.shape[-1])


def per_query(problem: Problem, by_head: Array, by_key_head: Array) -> Array:
    """(*B, N, T, X) times (*B, K, X, Y) gives (*B, N, T, Y)."""
    grouped = _grouped(by_head, by_key_head.shape[-3])
    product = jnp.matmul(grouped, by_key_head, precision=problem.precision)
    return product.reshape(*by_head.shape[:-1], -1)


def per_pair(problem: Problem, by_head: Array, by_key_head: Array) -> Array:
    """(*B, N, T, X) and (*B, K, S, X) give (*B, N, T, S)."""
    grouped = _grouped(by_head, by_key_head.shape[-3])
    product = jnp.einsum("...tx,...sx->...ts", grouped, by_key_head, precision=problem.precision)
    return product.reshape(*by_head.shape[:-1], -1)


def transposed(by_head: Array, key_heads: int) -> Array:
    """The left side of `per_key`. XLA's fast product on a CPU cannot transpose it itself,
    and the barrier keeps XLA from choosing a slower one that can."""
    return lax.optimization_barrier(_grouped(by_head, key_heads).mT)


def per_key(problem: Problem, left: Array, weights: Array) -> Array:
    """(*B, N, T, Y), `transposed`, and (*B, N, T, S) give (*B, K, Y, S), summed over groups too."""
    return jnp.matmul(left, _grouped(weights, left.shape[-3]), precision=problem.precision)


class Scores(NamedTuple):
    grid: Grid
    key: Array
    value: Array
    products: Array
    # `Problem.score` of the products, and -inf where the key is not visible.
    masked: Array


def compute_scores(problem: Problem, inputs: Inputs, tile: Tile, query: Array) -> Scores:
    grid = visibility.score_grid(inputs, tile)
    real = visibility.real_columns(problem, grid, tile)
    key, value = (
        load(array, tile.in_key, None if real is None else real.mT)
        if problem.paging is None
        else paging.load(problem, grid, tile, array, real).astype(query.dtype)
        for array in (inputs.key, inputs.value)
    )
    products = per_pair(problem, query, key)
    scores = products if problem.score is None else grid.apply(problem.score, products)
    visible = visibility.visible(problem, grid, tile)
    masked = scores if visible is None else jnp.where(visible, scores, -jnp.inf)
    return Scores(grid, key, value, products, masked)


def drop(problem: Problem, grid: Grid, weights: Array) -> Array:
    if problem.dropout is None:
        return weights
    keep, boost = grid.evaluate([problem.dropout.keep, problem.dropout.boost])
    return jnp.where(keep, weights * lax.stop_gradient(boost).astype(weights.dtype), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def relative_weights(scale: float, scores: Array, row_max: Array) -> Array:
    """`exp(scale * (scores - row_max))`, and 0 in a row with no visible key."""
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    # The minimum keeps the compiler from fusing a score's last product into the subtraction.
    # Near 1e11, the rounding that this would skip is large enough to overflow the exponential.
    scores = jnp.minimum(scores, row_max + _LOG_WEIGHT_LIMIT / scale)
    return jnp.exp(scale * (scores - row_max))


@relative_weights.defjvp
def _relative_weights_jvp(
    scale: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    weights = relative_weights(scale, *primals)
    return weights, scale * weights * (tangents[0] - tangents[1])
