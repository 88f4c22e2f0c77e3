"""A training step of a transformer: bfloat16 products, float32 weights, and AdamW."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.jax_peers import Attend
from benchmarks.workloads import Arrays, Workload, document_ids

_OPTIMIZER = optax.adamw(3e-4)


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    workload: Workload
    layers: int
    # The width of the MLP over the model's.
    expansion: float
    # RMSNorm, rotary positions and SwiGLU, in place of LayerNorm, learned positions and GELU.
    is_llama: bool = False
    # With none, the model is a stack of blocks from and to random vectors.
    vocabulary: int = 0

    def draw(self, w: Workload, key: Array) -> Arrays:
        width = w.heads * w.dim
        hidden = int(self.expansion * width)
        block = {
            "qkv": (width, (w.heads + 2 * w.kv_heads) * w.dim),
            "out": (width, width),
            "up": (width, 2 * hidden if self.is_llama else hidden),
            "down": (hidden, width),
        }
        shapes: dict[str, tuple[int, ...]]
        shapes = {name: (self.layers, *shape) for name, shape in block.items()}
        if self.vocabulary:
            shapes |= {"tokens": (self.vocabulary, width), "positions": (w.length, width)}
        params = {name: jax.random.normal(key, s) * 0.5 / width**0.5 for name, s in shapes.items()}
        data = (
            jax.random.randint(key, (w.batch, w.length + 1), 0, self.vocabulary)
            if self.vocabulary
            else jax.random.normal(key, (w.batch, w.length, width), w.dtype)
        )
        batch = {"data": data, "dropout_keys": jax.random.split(jax.random.key(0), self.layers)}
        if w.median_document:
            batch["documents"] = jnp.asarray(document_ids(w))
        return {"params": params, "moments": _OPTIMIZER.init(params), "batch": batch}

    def step(self, attend: Attend, w: Workload, x: Arrays) -> Any:
        loss, gradients = jax.value_and_grad(self._loss)(x["params"], attend, w, x["batch"])
        updates, moments = _OPTIMIZER.update(gradients, x["moments"], x["params"])
        return loss, optax.apply_updates(x["params"], updates), moments

    def _loss(self, params: Arrays, attend: Attend, w: Workload, batch: Arrays) -> Array:
        weights = {name: array.astype(w.dtype) for name, array in params.items()}
        tokens, positions = weights.pop("tokens", None), weights.pop("positions", None)
        x = data = batch["data"]
        if self.vocabulary:
            x = tokens[data[:, :-1]] + positions

        def block(x: Array, layer: tuple[Arrays, Array]) -> tuple[Array, None]:
            return self._block(attend, w, x, layer[0], {**batch, "dropout_key": layer[1]}), None

        x, _ = lax.scan(block, x, (weights, batch["dropout_keys"]))
        if not self.vocabulary:
            return jnp.square((x - data).astype(jnp.float32)).mean()
        logits = (self._normalize(x) @ tokens.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, data[:, 1:]).mean()

    def _block(self, attend: Attend, w: Workload, x: Array, weights: Arrays, rest: Arrays) -> Array:
        heads = (self._normalize(x) @ weights["qkv"]).reshape(w.batch, w.length, -1, w.dim)
        query, key, value = jnp.split(heads, [w.heads, w.heads + w.kv_heads], axis=2)
        if self.is_llama:
            query, key = _rotate(query), _rotate(key)
        attended = attend(w, {"query": query, "key": key, "value": value, **rest})
        x += attended.reshape(x.shape) @ weights["out"]
        hidden = self._normalize(x) @ weights["up"]
        if self.is_llama:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            return x + (jax.nn.silu(gate) * hidden) @ weights["down"]
        return x + jax.nn.gelu(hidden) @ weights["down"]

    def _normalize(self, x: Array) -> Array:
        mean = jnp.zeros(()) if self.is_llama else None
        return jax.nn.standardize(x.astype(jnp.float32), mean=mean).astype(x.dtype)


def _rotate(x: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = 1e4 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    halves = first * cos - second * sin, first * sin + second * cos
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)


GPT2 = Model(
    "GPT-2 small with dropout",
    Workload("", 16, 1024, 12, 64, causal=True, dropout=0.1),
    layers=12,
    expansion=4,
    vocabulary=50304,
)
LLAMA = Model(
    "Llama blocks with packed documents",
    Workload("", 2, 8192, 16, 128, kv_heads=4, causal=True, median_document=500),
    layers=4,
    expansion=2.75,
    is_llama=True,
)
