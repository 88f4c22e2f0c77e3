"""A drop-in for Equinox's attention layer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jax_flash.api import attention

__all__ = ["MultiheadAttention"]


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """`equinox.nn.MultiheadAttention` on `jax_flash.attention`.

    It has the stock layer's constructor and fields, so either loads the other's saved weights.
    """

    @classmethod
    def from_stock(cls, layer: eqx.nn.MultiheadAttention) -> Self:
        """Returns a layer that shares the weights and the settings of `layer`."""
        # The constructor would draw new weights.
        converted = object.__new__(cls)
        vars(converted).update(vars(layer))
        return converted

    def __call__(
        self,
        query: Array,
        key_: Array,
        value: Array,
        mask: Array | None = None,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[Array, Array, Array], tuple[Array, Array, Array]] | None = None,
        **options: Any,
    ) -> Array:
        """Takes the stock layer's arguments, and passes any others to `jax_flash.attention`."""
        if deterministic is not None:
            warnings.warn("Equinox deprecates `deterministic`. Use `inference`.", stacklevel=2)
            inference = deterministic
        if not query.ndim == key_.ndim == value.ndim == 2:
            raise ValueError(
                "`query`, `key_` and `value` must be (length, features), but their shapes are "
                f"{query.shape}, {key_.shape} and {value.shape}. Use `jax.vmap` for a batch."
            )

        def split(projection: eqx.nn.Linear, x: Array) -> Array:
            return jax.vmap(projection)(x).reshape(len(x), self.num_heads, -1)

        heads = (
            split(self.query_proj, query),
            split(self.key_proj, key_),
            split(self.value_proj, value),
        )
        if process_heads is not None:
            heads = process_heads(*heads)
        q, k, v = (x.astype(jnp.result_type(*heads)) for x in heads)
        out = attention(
            q,
            k,
            v,
            mask=None if mask is None else jnp.asarray(mask, bool),
            dropout_rate=self._dropout_rate(key, inference),
            dropout_key=key,
            return_residual=False,
            **options,
        )
        return jax.vmap(self.output_proj)(out.reshape(len(out), -1))

    def _dropout_rate(self, key: Array | None, inference: bool | None) -> float | Array:
        if type(self.dropout) is not eqx.nn.Dropout:
            raise TypeError(
                "Dropout runs inside the kernel, so the layer's `dropout` must be an "
                f"`equinox.nn.Dropout`, not {type(self.dropout).__name__}."
            )
        rate = self.dropout.p
        if isinstance(rate, int | float) and rate == 0:
            return 0.0
        if self.dropout.inference if inference is None else inference:
            return 0.0
        if key is None:
            raise RuntimeError("Dropout needs a `key`, unless the layer is in inference mode.")
        return rate
