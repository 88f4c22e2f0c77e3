"""Decoding from a paged cache of keys and values, and writing to one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_flash.api import Sharding, attend_draft
from jax_flash.arguments import INT32_MAX, Options, as_array, check_counts, check_options
from jax_flash.draft import make_draft
from jax_flash.ir.captures import AnyArray
from jax_flash.ir.gather import gather
from jax_flash.ir.placement import spec_of
from jax_flash.paging import Cache

_FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike | None] | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    epilogue: Callable[..., ArrayLike] | None = None,
    out_dtype: DTypeLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
    precision: lax.PrecisionLike = None,
    sharding: Sharding | None = None,
) -> Any:
    """Causal attention of each example's last tokens over its keys in a cache. It has no gradient.

    Slots and table entries past an example's length, or before its first query's window, may hold
    anything. No table and no length can cause a read outside the cache.

    Args:
        query: (..., T, N, H): each example's last T positions, whose keys are already written.
        key_pages: (P, page_size, K, H), in the query's dtype or in fp8.
        value_pages: (P, page_size, K, Hv), in the dtype of `key_pages`.
        page_table: (..., M) integers. Position j of an example is slot `j % page_size` of the
            page that its entry `j // page_size` names.
        key_value_seq_lengths: For each example, how many keys it has, the queries' own included.
        query_seq_lengths: For each example, how many of the T queries are real. They come first,
            and are then the example's last positions.
        key_scale: A scalar or (K,). A real key is the stored one times this.
        value_scale: Likewise for the values.

    The other arguments and the result are those of `attention`, with S = M * page_size.
    """
    query = as_array("query", query)
    key_pages = _check_pages("key_pages", key_pages)
    value_pages = _check_pages("value_pages", value_pages)
    _check_inputs(query, key_pages, value_pages)
    pages, page_size, key_heads, _ = key_pages.shape
    batch, heads = query.shape[:-3], query.shape[-2]
    table = _check_table(page_table, batch, page_size)
    if key_value_seq_lengths is None:
        raise TypeError("`key_value_seq_lengths` is needed to tell where each example ends.")
    options = Options(
        bias=bias,
        mask=mask,
        scale=scale,
        # A lone query stands at the last key, so the length says it all.
        is_causal=query.shape[-3] > 1,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        epilogue=epilogue,
        out_dtype=out_dtype,
        precision=precision,
    )
    cache = Cache(
        table,
        pages,
        page_size,
        _by_query_head(_check_scale("key_scale", key_scale, key_heads), heads),
        _by_query_head(_check_scale("value_scale", value_scale, key_heads), heads),
    )
    # Of keys and values in order, checking and drafting need only the shape.
    in_order: Any = jax.ShapeDtypeStruct(
        (*batch, table.shape[-1] * page_size, *value_pages.shape[2:]), value_pages.dtype
    )
    options = check_options(options, query, in_order)
    return attend_draft(
        query,
        key_pages,
        value_pages,
        *make_draft(query, in_order, options, cache=cache),
        implementation=implementation,
        sharding=sharding,
        return_residual=return_residual,
    )


def write_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    positions: ArrayLike,
    scale: ArrayLike | None = None,
) -> Array:
    """Returns the cache with new keys or values in it. Under `jit`, donated pages change in place.

    A token is dropped if its position is negative or past the table, or if its table entry is not
    the index of a page. Numbers too large for fp8 pages saturate.

    Args:
        pages: (P, page_size, K, H).
        new: (..., T, K, H).
        page_table: (..., M), as for `paged_attention`.
        positions: (..., T), the position of each token; or one axis fewer, the position of each
            example's first token, which the others follow.
        scale: A scalar or (K,). What is stored is `new / scale`.
    """
    pages, new = _check_pages("pages", pages), as_array("new", new)
    if new.ndim < 3 or new.shape[-2:] != pages.shape[2:]:
        raise ValueError(
            "`new` is (..., T, K, H) and `pages` (P, page_size, K, H), but their shapes are "
            f"{new.shape} and {pages.shape}. A single token needs an axis of T = 1."
        )
    if not jnp.issubdtype(new.dtype, jnp.floating):
        raise TypeError(f"`new` must hold floating-point numbers, not {new.dtype}.")
    tokens = new.shape[:-2]
    table = _check_table(page_table, tokens[:-1], pages.shape[1])
    is_per_token = as_array("positions", positions).ndim >= len(tokens)
    positions = check_counts("positions", positions, tokens if is_per_token else tokens[:-1])
    return _write(pages, new, table, positions, _check_scale("scale", scale, pages.shape[2]))


@jax.jit
def _write(pages: Array, new: Array, table: Array, positions: Array, scale: Array | None) -> Array:
    count, page_size, *_ = pages.shape
    rank, entries = new.ndim - 2, table.shape[-1]
    if positions.ndim < rank:
        # A sum that overflows is negative, and so dropped.
        positions = positions[..., None] + np.arange(new.shape[-3], dtype=np.int32)
    entry, slot = jnp.divmod(lax.broadcast_to_rank(positions, rank), page_size)
    page = gather(lax.broadcast_to_rank(table, rank)[..., None, :], entry.clip(0, entries - 1))
    # JAX drops an index past the end, but would wrap a negative one.
    page = jnp.where((entry >= 0) & (entry < entries) & (page >= 0), page, count)
    page = jnp.broadcast_to(page, new.shape[:-2])

    stored = new.astype(np.float64 if new.dtype == np.float64 else np.float32)
    if scale is not None:
        stored /= lax.broadcast_to_rank(scale.astype(stored.dtype)[..., None], new.ndim)
    if pages.dtype.name in _FP8_DTYPES:
        limit = float(jnp.finfo(pages.dtype).max)
        stored = stored.clip(-limit, limit)
    is_explicit = any(axes for array in (pages, stored, page) for axes in spec_of(array))
    return pages.at[page, slot].set(
        stored.astype(pages.dtype),
        mode="drop",
        out_sharding=jax.typeof(pages).sharding if is_explicit else None,
    )


def _is_wide_float(array: AnyArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating)) and array.dtype.itemsize > 1


def _check_pages(name: str, value: ArrayLike) -> AnyArray:
    pages = as_array(name, value)
    if pages.ndim != 4 or not pages.size:
        raise ValueError(
            f"`{name}` must be (pages, page_size, key heads, head dim) with no empty axis, but its "
            f"shape is {pages.shape}."
        )
    if pages.shape[0] * pages.shape[1] > INT32_MAX:
        raise ValueError(f"`{name}` may have 2^31 - 1 slots, but its shape is {pages.shape}.")
    if not (_is_wide_float(pages) or pages.dtype.name in _FP8_DTYPES):
        raise TypeError(
            f"`{name}` must hold {', '.join(_FP8_DTYPES)} or wider floats, not {pages.dtype}."
        )
    return pages


def _check_inputs(query: AnyArray, key_pages: AnyArray, value_pages: AnyArray) -> None:
    if (
        query.ndim < 3
        or key_pages.shape[:3] != value_pages.shape[:3]
        or query.shape[-1] != key_pages.shape[-1]
        or query.shape[-2] % key_pages.shape[2]
    ):
        raise ValueError(
            "`query` is (..., T, N, H), `key_pages` (P, page_size, K, H) and `value_pages` "
            f"(P, page_size, K, Hv), where K divides N, but their shapes are {query.shape}, "
            f"{key_pages.shape} and {value_pages.shape}."
        )
    own, of_keys, of_values = (
        jax.dtypes.canonicalize_dtype(x.dtype).name for x in (query, key_pages, value_pages)
    )
    if not _is_wide_float(query) or of_keys != of_values or of_keys not in (own, *_FP8_DTYPES):
        raise TypeError(
            "`query` must hold floats of 16 bits or more, and `key_pages` and `value_pages` be "
            f"both of its dtype or of one fp8 dtype, but they are {own}, {of_keys} and {of_values}."
        )


def _check_table(value: ArrayLike, batch: tuple[int, ...], page_size: int) -> AnyArray:
    table = as_array("page_table", value)
    if table.shape[:-1] != batch or not table.ndim or not table.shape[-1]:
        raise ValueError(
            f"`page_table` must have a row of one or more pages for each example, so the batch "
            f"axes {batch} and one more, but its shape is {table.shape}."
        )
    if table.shape[-1] * page_size > INT32_MAX:
        raise ValueError(
            f"`page_table` may span 2^31 - 1 positions, not {table.shape[-1]} pages of {page_size}."
        )
    return check_counts("page_table", table, table.shape)


def _check_scale(name: str, value: ArrayLike | None, key_heads: int) -> AnyArray | None:
    if value is None:
        return None
    scale = as_array(name, value)
    is_real = any(jnp.issubdtype(scale.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real or scale.shape not in ((), (1,), (key_heads,)):
        raise ValueError(
            f"`{name}` must be a real number, or one for each of the {key_heads} key heads, but it "
            f"is {scale.dtype} of shape {scale.shape}."
        )
    return scale


def _by_query_head(scale: AnyArray | None, heads: int) -> AnyArray | None:
    if scale is None or scale.size == 1:
        return scale
    numpy = np if isinstance(scale, np.ndarray) else jnp
    return numpy.broadcast_to(scale[:, None], (scale.size, heads // scale.size)).reshape(heads)
