"""The ways in which programs call attention, each written around any attention function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_flash
from benchmarks import jax_peers
from benchmarks.usage import models
from benchmarks.workloads import Arrays, Workload

Attention = Callable[..., Array]

CUDNN = partial(jax.nn.dot_product_attention, implementation="cudnn")
XLA = jax.nn.dot_product_attention


def draw_arrays(w: Workload, key: Array) -> Arrays:
    heads = {"query": w.heads, "key": w.kv_heads, "value": w.kv_heads, "cotangent": w.heads}
    return {
        name: jax.random.normal(own_key, (w.batch, w.length, count, w.dim), w.dtype)
        for (name, count), own_key in zip(heads.items(), jax.random.split(key, 4), strict=True)
    }


def _draw_with_mask(w: Workload, key: Array) -> Arrays:
    """Flax's `combine_masks` of a causal mask and one for padding, which hides a quarter."""
    b, _, i, j = jnp.ogrid[: w.batch, :1, : w.length, : w.length]
    return {**draw_arrays(w, key), "mask": (j <= i) & (j < w.length - b * w.length // w.batch // 2)}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    # The first array that it returns is compared with the peer's.
    run: Callable[[Attention, Workload, Arrays], Any]
    draw: Callable[[Workload, Array], Arrays] = draw_arrays
    ours: Attention = jax_flash.attention
    peer: Attention = CUDNN
    is_eager: bool = False

    def tiny(self) -> Case:
        """A CPU runs it at once."""
        peer = jax_peers.unfused if self.peer is jax_peers.cudnn else XLA
        w = dataclasses.replace(self.workload.tiny(), length=48, dim=8, value_dim=8)
        return dataclasses.replace(self, workload=w, peer=peer)


def forward(attention: Attention, w: Workload, x: Arrays) -> Array:
    return attention(x["query"], x["key"], x["value"], mask=x.get("mask"), is_causal=w.causal)


def _vmapped(attention: Attention, w: Workload, x: Arrays) -> Array:
    return jax.vmap(partial(forward, attention, w))(x)


def _scanned_with_remat(attention: Attention, w: Workload, x: Arrays) -> Array:
    def layer(query: Array, _: None) -> tuple[Array, None]:
        return query + forward(attention, w, {**x, "query": query}), None

    return lax.scan(jax.checkpoint(layer, prevent_cse=False), x["query"], length=8)[0]


def training(attention: Attention, w: Workload, x: Arrays, model: Any = forward) -> Any:
    learned = {name: x[name] for name in ("query", "key", "value")}
    out, pull_back = jax.vjp(lambda learned: model(attention, w, {**x, **learned}), learned)
    return pull_back(x["cotangent"]), out


def _in_both_passes(name: str, w: Workload, model: Any = forward, **options: Any) -> list[Case]:
    return [
        Case(f"{name}, forward", w, model, **options),
        Case(f"{name}, training", w, partial(training, model=model), **options),
    ]


def _on_a_cpu(*shape: int, causal: bool = False) -> list[Case]:
    batch, length, heads, dim = shape
    w = Workload("", batch, length, heads, dim, causal=causal, dtype="float32")
    return _in_both_passes(f"{shape}{', causal' * causal}", w, peer=XLA)


def _training_step(model: models.Model) -> Case:
    return Case(model.name, model.workload, model.step, model.draw, jax_peers.ours, jax_peers.cudnn)


USUAL = Workload("", 4, 2048, 16, 128, causal=True)
_SMALL = Workload("", 1, 128, 4, 128, causal=True)
_MASKED = Workload("", 8, 1024, 16, 64)
_MASKED_FLOAT32 = dataclasses.replace(_MASKED, dtype="float32")

GROUPS = {
    "calls": [
        *_in_both_passes("jit", USUAL),
        *_in_both_passes("eager", USUAL, is_eager=True),
        *_in_both_passes("vmap", USUAL, _vmapped),
        Case("scan with remat, training", USUAL, partial(training, model=_scanned_with_remat)),
        *_in_both_passes("dense mask", _MASKED, draw=_draw_with_mask),
        # cuDNN takes no float32.
        *_in_both_passes("dense mask, float32", _MASKED_FLOAT32, draw=_draw_with_mask, peer=XLA),
        *_in_both_passes("tiny, jit", _SMALL),
        *_in_both_passes("tiny, eager", _SMALL, is_eager=True),
        *_in_both_passes("128k tokens", Workload("", 1, 131072, 4, 128, causal=True)),
    ],
    "models": [_training_step(models.GPT2), _training_step(models.LLAMA)],
    "cpu": [
        *_on_a_cpu(1, 4096, 8, 64),
        *_on_a_cpu(1, 4096, 8, 64, causal=True),
        *_on_a_cpu(2, 512, 8, 64),
        *_on_a_cpu(8, 128, 8, 64, causal=True),
        *_on_a_cpu(32, 64, 4, 32),
        *_on_a_cpu(1, 128, 4, 64),
    ],
}
