"""A small character-level GPT in plain JAX, around any attention function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class GPT:
    vocabulary: int
    layers: int
    heads: int
    head_dim: int
    dropout_rate: float
    # Takes the arguments of `jax_flash.attention`.
    attention: Callable[..., Array]
    attention_dtype: DTypeLike
    # For training: puts a (B, T) array in the order, and on the devices, that `attention` expects.
    arrange: Callable[[Array], Array] = lambda x: x

    def init(self, key: Array) -> Params:
        width = self.heads * self.head_dim
        layer = {
            "qkv": (width, 3, self.heads, self.head_dim),
            "out": (self.heads, self.head_dim, width),
            "up": (width, 4 * width),
            "down": (4 * width, width),
        }
        shapes = {
            "embed": (self.vocabulary, width),
            "layers": [layer] * self.layers,
            "unembed": (width, self.vocabulary),
        }
        leaves, tree = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
        keys = jax.random.split(key, len(leaves))
        arrays = [0.02 * jax.random.normal(k, shape) for k, shape in zip(keys, leaves, strict=True)]
        return jax.tree.unflatten(tree, arrays)

    def partition_specs(self, axis: str) -> Params:
        """Tensor parallelism: splits the heads and the hidden units over the mesh axis `axis`."""
        layer = {
            "qkv": jax.P(None, None, axis),
            "out": jax.P(axis),
            "up": jax.P(None, axis),
            "down": jax.P(axis),
        }
        return {"embed": jax.P(), "layers": [layer] * self.layers, "unembed": jax.P()}

    def logits(
        self,
        params: Params,
        tokens: Array,
        dropout_key: Array | None = None,
        positions: Array | None = None,
    ) -> Array:
        """`positions` broadcast to the shape of `tokens`, and count from 0 by default."""
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        # Indexing would make the gradient a scatter, whose sums on a GPU differ from run to run.
        x = jax.nn.one_hot(tokens, self.vocabulary) @ params["embed"]
        for i, layer in enumerate(params["layers"]):
            q, k, v = jnp.einsum("btw,wxnh->xbtnh", _normalize(x), layer["qkv"])
            q, k = _rotate(q, positions), _rotate(k, positions)
            attended = self.attention(
                *(a.astype(self.attention_dtype) for a in (q, k, v)),
                is_causal=True,
                dropout_rate=0.0 if dropout_key is None else self.dropout_rate,
                dropout_key=None if dropout_key is None else jax.random.fold_in(dropout_key, i),
            )
            x += jnp.einsum("btnh,nhw->btw", attended.astype(x.dtype), layer["out"])
            x += jnp.square(jax.nn.relu(_normalize(x) @ layer["up"])) @ layer["down"]
        return _normalize(x) @ params["unembed"]

    def loss(self, params: Params, tokens: Array, dropout_key: Array) -> Array:
        """The mean cross-entropy of each token after the first."""
        inputs, targets = self.arrange(tokens[:, :-1]), self.arrange(tokens[:, 1:])
        positions = self.arrange(jnp.arange(inputs.shape[1])[None])
        log_p = jax.nn.log_softmax(self.logits(params, inputs, dropout_key, positions))
        return -(log_p * jax.nn.one_hot(targets, self.vocabulary)).sum(axis=-1).mean()

    def sample(self, params: Params, prompt: Array, key: Array, count: int) -> Array:
        """Continues `prompt`, always looking back over as many tokens as it has."""

        def step(window: Array, key: Array) -> tuple[Array, Array]:
            token = jax.random.categorical(key, self.logits(params, window[None])[0, -1] / 0.7)
            return jnp.append(window[1:], token.astype(window.dtype)), token

        return jax.lax.scan(step, prompt, jax.random.split(key, count))[1]


def _normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)


def _rotate(x: Array, positions: Array) -> Array:
    """Rotary position embedding of (B, T, N, H)."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = 1000.0 ** -jnp.linspace(0, 1, first.shape[-1])
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
