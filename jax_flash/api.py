"""The main public call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_flash import core
from jax_flash.arguments import Options, check_implementation, check_inputs, check_options
from jax_flash.describe import describe
from jax_flash.draft import Draft, make_draft
from jax_flash.ir.captures import AnyArray

Sharding = NamedSharding | PartitionSpec


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    q_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    pad_segment_id: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    epilogue: Callable[..., ArrayLike] | None = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    sharding: Sharding | None = None,
    forward_mode: bool = False,
) -> Any:
    """Exact attention in linear memory. It extends `jax.nn.dot_product_attention`.

    A score is `scale * q.k`, then `softcap * tanh(s / softcap)`, then `+ bias`, then `score_mod`.
    A key is visible only if every mask argument allows it, and a query that sees no key gives
    zeros. Dropout follows the softmax.

    Args:
        query: (..., T, N, H), with any number of batch axes.
        key: (..., S, K, H), where K divides N.
        value: (..., S, K, Hv).
        bias: Added to the scores. It broadcasts to (..., N, T, S) and is never expanded.
        mask: True where a key is visible. It broadcasts likewise.
        scale: Any scalar; 1 / sqrt(H) by default.
        is_causal: A query sees the keys up to its own position.
        query_seq_lengths: For each example, how many queries are not padding.
        key_value_seq_lengths: Likewise for the keys.
        local_window_size: How far a query sees to the (left, right), or to both sides. None on a
            side means no limit.
        implementation: "cuda" or "xla" insists on that backend. None takes the CUDA kernels on an
            NVIDIA GPU and XLA elsewhere.
        return_residual: Also return the scores' log-sum-exp, (..., T, N) in float32.
        q_offset: Query i stands at position `i + q_offset`. An integer, or one for each example.
        segment_ids: (..., T) integers, or a (query ids, key ids) pair. Equal ids see each other.
        pad_segment_id: Tokens with this id are padding.
        softcap: The bound on the scores' magnitude. 0 and infinity mean none.
        sinks: (N,) logits that join each row's denominator.
        dropout_rate: The chance, in [0, 1), that a weight is dropped.
        dropout_key: A typed or legacy JAX key. `dropout_mask` gives the mask that it draws.
        broadcast_dropout: All examples and heads share one mask.
        score_mod: A scalar function `(score, b, h, q_idx, kv_idx)` that returns the new score.
        mask_mod: A scalar function `(b, h, q_idx, kv_idx)` that is true where a key is visible.
        epilogue: A scalar function `(out, b, h, q_idx, d_idx)` of the float32 output.
        out_dtype: The output's dtype; the query's by default.
        precision: For float32 inputs, as in `jnp.matmul`.
        sharding: The query's sharding. On Auto meshes it makes the call cacheable and exportable.
        forward_mode: Allows `jax.jvp`.

    Returns:
        The output, (..., T, N, Hv); or the output and the residual.
    """
    query, key, value = check_inputs(query, key, value)
    options = Options(
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        q_offset=q_offset,
        segment_ids=segment_ids,
        pad_segment_id=pad_segment_id,
        softcap=softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        broadcast_dropout=broadcast_dropout,
        score_mod=score_mod,
        mask_mod=mask_mod,
        epilogue=epilogue,
        out_dtype=out_dtype,
        precision=precision,
    )
    return attend_draft(
        query,
        key,
        value,
        *make_draft(query, value, check_options(options, query, key)),
        implementation=implementation,
        sharding=sharding,
        return_residual=return_residual,
        forward_mode=forward_mode,
    )


def attend_draft(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    draft: Draft,
    arrays: Sequence[AnyArray],
    *,
    implementation: str | None,
    sharding: Sharding | None,
    return_residual: bool,
    forward_mode: bool = False,
) -> Any:
    """Runs a call whose arrays are checked. With paging, `key` and `value` are the pages."""
    check_implementation(implementation)
    return (_attend_cached if draft.is_cacheable else _attend)(
        query,
        key,
        value,
        arrays,
        draft=draft,
        implementation=implementation,
        sharding=_check_sharding(sharding, query.ndim),
        forward_mode=bool(forward_mode),
        return_residual=bool(return_residual),
    )


def _check_sharding(sharding: Any, rank: int) -> Sharding | None:
    """Also adds the batch axis that a query without one is given."""
    if sharding is None:
        return None
    if not isinstance(sharding, Sharding):
        raise TypeError(f"`sharding` must be a NamedSharding or a PartitionSpec, not {sharding!r}.")
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if len(spec) > rank:
        raise ValueError(f"`sharding` is {spec}, but `query` has only {rank} axes.")
    spec = PartitionSpec(None, *spec) if rank == 3 else spec
    return sharding.update(spec=spec) if isinstance(sharding, NamedSharding) else spec


def _attend(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    arrays: Sequence[AnyArray],
    *,
    draft: Draft,
    **settings: Any,
) -> Array | tuple[Array, Array]:
    if draft.paging is not None:
        slots = (lax.collapse(jnp.asarray(pages), 0, 2) for pages in (key, value))
        key, value = (lax.broadcast_to_rank(x, query.ndim) for x in slots)
    inputs = (jnp.asarray(x) if x.ndim > 3 else jnp.asarray(x)[None] for x in (query, key, value))
    results = core.attend(*describe(draft, arrays, *inputs), **settings)
    out, residual = results if query.ndim > 3 else jax.tree.map(lambda x: x.squeeze(0), results)
    return out if residual is None else (out, residual)


_attend_cached = jax.jit(
    _attend,
    static_argnames=("draft", "implementation", "sharding", "forward_mode", "return_residual"),
)
