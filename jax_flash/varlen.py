"""Attention over sequences packed end to end, in FlashAttention's form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_flash.api import attention
from jax_flash.arguments import as_array, check_inputs, check_window, known
from jax_flash.ir.captures import AnyArray
from jax_flash.mods import MaskMod, ScoreMod, and_masks

_REPLACED = (
    "q_offset",
    "segment_ids",
    "pad_segment_id",
    "query_seq_lengths",
    "key_value_seq_lengths",
)


def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    is_causal: bool = False,
    local_window_size: ArrayLike | Sequence[ArrayLike | None] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    epilogue: Callable[..., ArrayLike] | None = None,
    **options: Any,
) -> Any:
    """Attends within each of the sequences that are packed along the first axis.

    `query` is (T, N, H), `key` (S, K, H) and `value` (S, K, Hv). Sequence i has the queries from
    `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise the keys. Other tokens are padding.

    A sequence's last query stands at its last key, for causality, windows and mods. Mods get the
    sequence's number as `b` and positions within the sequence. Other options are `attention`'s;
    `bias`, `mask` and dropout refer to the packed axes.
    """
    query, key, value = check_inputs(query, key, value)
    if query.ndim != 3:
        raise ValueError(f"A packed `query` is (T, N, H), with no batch axis; got {query.shape}.")
    for name in set(options).intersection(_REPLACED):
        raise TypeError(f"`varlen_attention` takes no `{name}`: the `cu_seqlens` decide it.")
    query_bounds = _check_bounds("cu_seqlens_q", cu_seqlens_q, query.shape[0])
    key_bounds = _check_bounds("cu_seqlens_k", cu_seqlens_k, key.shape[0])
    if query_bounds.shape != key_bounds.shape:
        raise ValueError(
            "`cu_seqlens_q` and `cu_seqlens_k` must describe equally many sequences, but their "
            f"shapes are {query_bounds.shape} and {key_bounds.shape}."
        )
    query_ids, query_start = _sequences(query_bounds, query.shape[0])
    key_ids, key_start = _sequences(key_bounds, key.shape[0])
    sequence = jnp.maximum(query_ids, 0)
    # How far each query's own key lies ahead of it along the packed axes.
    lead = jnp.asarray(key_bounds - query_bounds)[sequence + 1]
    first_key = jnp.asarray(key_bounds)[sequence]

    def within_sequence(mod: Any) -> Any:
        def shifted(*args: Array) -> Array:
            *score, _, h, q, kv = args
            return mod(*score, sequence[q], h, q + lead[q] - first_key[q], kv - key_start[kv])

        return mod and shifted

    def shifted_epilogue(out: Array, b: Array, h: Array, q: Array, d: Array) -> ArrayLike:
        assert epilogue is not None
        return epilogue(out, sequence[q], h, q - query_start[q], d)

    masks = [within_sequence(mask_mod)] if mask_mod else []
    if cu_seqlens_q is cu_seqlens_k or _are_equal(query_bounds, key_bounds):
        options.update(is_causal=is_causal, local_window_size=local_window_size)
    else:
        # As elements of arrays, the sizes are not compiled into the kernel.
        left, right = (
            x if x is None else jnp.asarray(x[None]) for x in check_window(local_window_size, ())
        )
        if is_causal:
            masks.append(lambda b, h, q, kv: kv - q <= lead[q])
        if left is not None:
            masks.append(lambda b, h, q, kv: q + lead[q] - kv <= left[0])
        if right is not None:
            masks.append(lambda b, h, q, kv: kv - q - lead[q] <= right[0])
    is_empty = not query.shape[0] or not key.shape[0]
    return attention(
        query,
        key,
        value,
        segment_ids=(query_ids, key_ids),
        pad_segment_id=-1,
        # JAX cannot index an empty array, and there is no score to change.
        score_mod=None if is_empty else within_sequence(score_mod),
        mask_mod=and_masks(*masks) if masks and not is_empty else None,
        epilogue=shifted_epilogue if epilogue and query.shape[0] else None,
        **options,
    )


def _check_bounds(name: str, value: ArrayLike, tokens: int) -> AnyArray:
    bounds = as_array(name, value)
    if bounds.ndim != 1 or bounds.size < 2 or not jnp.issubdtype(bounds.dtype, jnp.integer):
        raise ValueError(
            f"`{name}` must be a vector of integers, one more than there are sequences, but it is "
            f"{bounds.dtype} of shape {bounds.shape}."
        )
    given = known(bounds)
    if given is not None and (given[0] < 0 or given[-1] > tokens or any(given[1:] < given[:-1])):
        raise ValueError(
            f"`{name}` must be cumulative lengths, which never fall and stay within the {tokens} "
            f"packed tokens; got {given}."
        )
    return bounds.astype(np.int32)


def _are_equal(first: AnyArray, second: AnyArray) -> bool:
    are_static = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return are_static and np.array_equal(first, second)


def _sequences(bounds: AnyArray, length: int) -> tuple[Array, Array]:
    """Each token's sequence, or -1 for padding, and where that sequence starts."""
    tokens = lax.iota(np.int32, length)
    # The default method is a loop, which takes a GPU kernel for each step.
    ids = jnp.searchsorted(bounds, tokens, side="right", method="scan_unrolled") - 1
    ids = jnp.where(ids < bounds.size - 1, ids, -1).astype(np.int32)
    return ids, jnp.asarray(bounds)[jnp.maximum(ids, 0)]
