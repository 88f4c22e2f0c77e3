"""Gathers over a grid, with gradients that are the same bits on every run.

The gradient of a plain gather is a scatter, which a GPU sums with atomics in any order.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.ir.placement import replicated, sharded, spec_of

# Up to this length, comparing the index with every position is the cheapest way in both passes.
_SHORT_TABLE = 128


def gather(table: Array, index: Array) -> Array:
    """Indexes the table's last axis. Its other axes and the index's broadcast."""
    if table.shape[-1] > _SHORT_TABLE:
        return _long_gather(table, index)
    positions = lax.broadcast_to_rank(lax.iota(np.int32, table.shape[-1]), table.ndim)
    picked = jnp.where(index[..., None] == positions, table, jnp.zeros((), table.dtype))
    return picked.any(-1) if table.dtype == bool else picked.sum(-1, table.dtype)


@jax.custom_jvp
def _long_gather(table: Array, index: Array) -> Array:
    def take(index: Array, table: Array) -> Array:
        return jnp.take_along_axis(table, index[..., None], -1, mode="clip").squeeze(-1)

    if not any((*spec_of(table), *spec_of(index))):
        return take(index, table)
    # JAX's types cannot tell how a gather along Explicit axes is split, but its compiler can.
    both = jax.typeof(jnp.broadcast_arrays(index, table[..., 0])[0]).sharding
    with jax.sharding.use_abstract_mesh(both.mesh):
        return jax.sharding.auto_axes(take, axes=both.mesh.explicit_axes, out_sharding=both)(
            index, table
        )


@_long_gather.defjvp
def _long_gather_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    table, index = primals
    out = _long_gather(table, index)
    if not jnp.issubdtype(out.dtype, jnp.floating):
        return out, np.zeros(out.shape, jax.dtypes.float0)  # type: ignore[return-value]
    starts = np.arange(0, table.size, table.shape[-1], dtype=np.int32).reshape(table.shape[:-1])
    flat = _gather_once_each(replicated(tangents[0]).ravel(), (replicated(index) + starts).ravel())
    return out, sharded(flat.reshape(out.shape), jax.typeof(out).sharding.mesh, spec_of(out))


def _gather_once_each(vector: Array, index: Array) -> Array:
    """`vector[index]`, reading no element twice, so that its transpose adds in a fixed order."""
    order = jnp.argsort(index)
    ordered = index[order]
    is_first = jnp.diff(ordered, prepend=np.int32(-1)) != 0
    firsts = vector.at[jnp.where(is_first, ordered, vector.size)].get(mode="fill", fill_value=0)

    def carry(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1])

    return lax.associative_scan(carry, (is_first, firsts))[1][jnp.argsort(order)]
