"""An `attention_fn` for Flax's attention layers, both linen's and NNX's."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen, nnx
from flax.nnx.nn import dtypes
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_flash.api import attention
from jax_flash.reference import reference_attention

__all__ = ["attention_fn", "make_attention_fn"]

_SET_ON_THE_LAYER = ("dropout_rate", "dropout_key", "broadcast_dropout")
_OPTIONS = set(inspect.signature(attention).parameters) - {
    "query",
    "key",
    "value",
    "return_residual",
}
_USE_THE_QUERYS_POSITION = ("local_window_size", "score_mod", "mask_mod")


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Returns an `attention_fn` that passes these options to `jax_flash.attention`.

    They may hold traced arrays. `mask`, `bias` and `is_causal` combine with the layer's own, and
    `precision` replaces the layer's. Dropout is set on the layer.
    """
    for name in options:
        if name in _SET_ON_THE_LAYER:
            raise TypeError(
                f"`{name}` comes from the Flax layer: give it `dropout_rate`, `broadcast_dropout` "
                'and a "dropout" random stream.'
            )
        if name not in _OPTIONS:
            raise TypeError(f"`{name}` is not an option that an `attention_fn` can take.")
    return _AttentionFn(options)


@dataclasses.dataclass(frozen=True, eq=False)
class _AttentionFn:
    """Takes the arguments of Flax's `dot_product_attention`, and runs `jax_flash.attention`."""

    options: Mapping[str, Any]

    # Linen passes only the keywords named here, so even those that are refused have to be.
    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: ArrayLike | None = None,
        dropout_rate: ArrayLike = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: linen.Module | nnx.Module | None = None,
        *,
        force_fp32_for_softmax: bool = False,
        einsum_dot_general: Callable[..., Array] | None = None,
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
        promote_dtype: Callable[..., tuple[Array, ...]] = dtypes.promote_dtype,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
    ) -> Array:
        if einsum_dot_general or qk_attn_weights_einsum or attn_weights_value_einsum:
            raise ValueError(
                "jax_flash fuses attention's two products, so it cannot use `einsum_dot_general`, "
                "`qk_attn_weights_einsum` or `attn_weights_value_einsum`. Leave them unset."
            )
        if input_positions is not None:
            raise ValueError(
                "`input_positions` is for a position embedding, which this function does not "
                "apply. Wrap it in one that rotates the query and the key."
            )
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        own = self.options
        options = {"precision": precision, **own}
        options["bias"] = _combine(jnp.add, bias, own.get("bias"))
        options["mask"] = _combine(jnp.logical_and, _boolean(mask), _boolean(own.get("mask")))
        options["is_causal"] = is_causal or own.get("is_causal", False)
        if "q_offset" not in own and mask is not None and _may_be_decoding(query, key):
            options["q_offset"] = _decoding_position(mask, query, key, options)
        # The softmax is always in float32. Flax's flag also widens a result of inferred dtype.
        if force_fp32_for_softmax and dtype is None:
            options.setdefault("out_dtype", jnp.promote_types(query.dtype, jnp.float32))

        if module is not None:
            _, weights = reference_attention(query, key, value, **options, return_weights=True)
            _sow(module, weights.astype(query.dtype))
        return attention(
            query,
            key,
            value,
            **options,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_key=dropout_rng,
            broadcast_dropout=broadcast_dropout,
        )


def _boolean(mask: ArrayLike | None) -> Array | None:
    return None if mask is None else jnp.asarray(mask, bool)


def _combine(join: Callable[..., Array], first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    rank = max(jnp.ndim(first), jnp.ndim(second))
    return join(*(lax.broadcast_to_rank(jnp.asarray(x), rank) for x in (first, second)))


def _may_be_decoding(query: Array, key: Array) -> bool:
    return query.shape[-3:-2] == (1,) and key.shape[-3:-2] > (1,)


def _decoding_position(
    mask: ArrayLike, query: Array, key: Array, options: Mapping[str, Any]
) -> ArrayLike:
    """A decoding layer passes its whole cache, and only its mask tells how much is filled."""
    if options["is_causal"]:
        indices = jnp.where(mask, jnp.arange(key.shape[-3]), 0)
        return lax.broadcast_to_rank(indices, query.ndim).max((-3, -2, -1))
    for name in _USE_THE_QUERYS_POSITION:
        if options.get(name) is not None:
            raise ValueError(
                f"`{name}` needs the position of this lone query, which Flax does not pass. If the "
                "layer is decoding, give `make_attention_fn` `is_causal=True`, and the position is "
                "read from the cache's mask. Otherwise give it `q_offset`, such as 0."
            )
    return 0


def _sow(module: linen.Module | nnx.Module, weights: Array) -> None:
    if isinstance(module, nnx.Module):
        module.sow(nnx.Intermediate, "attention_weights", weights)
    else:
        module.sow("intermediates", "attention_weights", weights)


attention_fn = make_attention_fn()
