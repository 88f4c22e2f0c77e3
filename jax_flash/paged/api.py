"""Decoding from a paged cache of keys and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_flash.api import Sharding, attend_draft
from jax_flash.arguments import Options, as_array, check_options
from jax_flash.draft import make_draft
from jax_flash.ir.captures import AnyArray
from jax_flash.paged.checks import FP8_DTYPES, check_pages, check_scale, check_table, is_wide_float
from jax_flash.paging import Cache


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
    key_pages = check_pages("key_pages", key_pages)
    value_pages = check_pages("value_pages", value_pages)
    _check_inputs(query, key_pages, value_pages)
    pages, page_size, key_heads, _ = key_pages.shape
    batch, heads = query.shape[:-3], query.shape[-2]
    table = check_table(page_table, batch, page_size)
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
        _by_query_head(check_scale("key_scale", key_scale, key_heads), heads),
        _by_query_head(check_scale("value_scale", value_scale, key_heads), heads),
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
    if not is_wide_float(query) or of_keys != of_values or of_keys not in (own, *FP8_DTYPES):
        raise TypeError(
            "`query` must hold floats of 16 bits or more, and `key_pages` and `value_pages` be "
            f"both of its dtype or of one fp8 dtype, but they are {own}, {of_keys} and {of_values}."
        )


def _by_query_head(scale: AnyArray | None, heads: int) -> AnyArray | None:
    if scale is None or scale.size == 1:
        return scale
    numpy = np if isinstance(scale, np.ndarray) else jnp
    return numpy.broadcast_to(scale[:, None], (scale.size, heads // scale.size)).reshape(heads)
