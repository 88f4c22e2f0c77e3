"""jax_flash, and the peers that run in JAX."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_flash
from benchmarks import check, workloads
from benchmarks.workloads import Arrays, Inputs, Workload, make_inputs

Attend = Callable[[Workload, Arrays], Array]

_DROPOUT_KEY = np.array([0, 1], np.uint32)


def ours(w: Workload, x: Arrays, fuse_gate: bool = True) -> Array:
    if w.page_size:
        return jax_flash.paged_attention(
            *(x[name] for name in ("query", "key", "value", "page_table", "lengths")),
            key_scale=x.get("cache_scale"),
            value_scale=x.get("cache_scale"),
        )
    options: dict[str, Any] = {"is_causal": w.causal, "key_value_seq_lengths": x.get("lengths")}
    if w.window:
        options["local_window_size"] = w.window - 1, 0
    if w.prefix:
        options["mask_mod"] = jax_flash.mods.prefix_lm(w.prefix)
    if w.median_document:
        options["segment_ids"] = x["documents"]
    if w.softcap:
        options["softcap"] = w.softcap
    if w.bias == "pair":
        options["bias"] = _dense_bias(w, x)
    if w.bias == "alibi":
        options["score_mod"] = jax_flash.mods.alibi(x["slopes"])
    if w.bias == "t5":
        options["score_mod"] = jax_flash.mods.t5_bias(
            x["table"], max_distance=workloads.T5_MAX_DISTANCE
        )
    if w.dropout:
        options |= {"dropout_rate": w.dropout, "dropout_key": x["dropout_key"]}
    if w.gated and fuse_gate:
        options["epilogue"] = lambda out, b, h, i, d: _gated(out, x["gate"][b, i, h, d])
    return jax_flash.attention(x["query"], x["key"], x["value"], **options)


def ours_then_gate(w: Workload, x: Arrays) -> Array:
    return _gated(ours(w, x, fuse_gate=False), x["gate"]).astype(w.dtype)


def _gated(out: Array, gate: Array) -> Array:
    return out * jax.nn.sigmoid(gate.astype(np.float32))


def cudnn(w: Workload, x: Arrays) -> Array:
    # jax.nn's wrapper offers no dropout, packing or unequal head dims.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    options: dict[str, Any] = {"mask_type": MaskType.CAUSAL if w.causal else MaskType.NO_MASK}
    if w.ragged:
        options = {"mask_type": MaskType.PADDING, "kv_seqlen": x["lengths"]}
        options["q_seqlen"] = jnp.asarray(np.ones(w.batch, np.int32))
    if w.median_document:
        rows = workloads.document_lengths(w)
        lengths = np.full((w.batch, max(map(len, rows))), -1, np.int32)
        starts = np.full((w.batch, lengths.shape[1] + 1), -1, np.int32)
        for b, row in enumerate(rows):
            lengths[b, : len(row)], starts[b, : len(row)] = row, row.cumsum() - row
        options = {"mask_type": MaskType.PADDING_CAUSAL}
        options |= dict.fromkeys(("q_seqlen", "kv_seqlen"), jnp.asarray(lengths))
        options |= dict.fromkeys(("q_offsets", "kv_offsets"), jnp.asarray(starts))
    return dot_product_attention(
        x["query"],
        x["key"],
        x["value"],
        bias=_dense_bias(w, x).astype(w.dtype) if w.bias in ("t5", "pair") else x.get("bias"),
        mask=x.get("mask"),
        scale=w.scale,
        dropout_rate=w.dropout,
        sliding_window_length=w.window or None,
        **options,
    )


def fa3(w: Workload, x: Arrays) -> Array:
    from flash_attn3_jax import flash_mha, flash_mha_varlen

    qkv = x["query"], x["key"], x["value"]
    if not w.median_document:
        window = (w.window - 1, 0) if w.window else (-1, -1)
        return flash_mha(*qkv, is_causal=w.causal, window_size=window)
    bounds, longest = workloads.document_bounds(w)
    out = flash_mha_varlen(
        *(array.reshape(-1, *array.shape[2:]) for array in qkv),
        jnp.asarray(bounds),
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=w.scale,
        is_causal=w.causal,
    )
    return out.reshape(x["query"].shape)


def unfused(w: Workload, x: Arrays) -> Array:
    key, value = (jnp.repeat(x[name], w.heads // w.kv_heads, axis=2) for name in ("key", "value"))
    scores = jnp.einsum("btnh,bsnh->bnts", x["query"], key, preferred_element_type=np.float32)
    scores *= w.scale
    if w.softcap:
        scores = w.softcap * jnp.tanh(scores / w.softcap)
    if w.bias:
        scores += _dense_bias(w, x)
    if w.is_masked:
        scores = jnp.where(_dense_mask(w, x), scores, -jnp.inf)
    weights = jax.nn.softmax(scores)
    if w.dropout:
        keep = jax.random.bernoulli(x["dropout_key"], 1 - w.dropout, weights.shape)
        weights = jnp.where(keep, weights / (1 - w.dropout), 0)
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(w.dtype), value)


def _dense_bias(w: Workload, x: Arrays) -> Array:
    if w.bias == "pair":
        return x["pairs"][None]
    h, i, j = jnp.ogrid[: w.heads, : w.length, : w.length]
    return w.bias_function(x)(h, i, j)[None]


def _dense_mask(w: Workload, x: Arrays) -> Array:
    b, i, j = jnp.ogrid[: w.batch, : w.length, : w.length]
    return w.visible(x, b, i, j).reshape(-1, 1, w.length, w.length)


class _Programs(NamedTuple):
    timed: jax.stages.Compiled
    last_head: jax.stages.Compiled


class Runner:
    """Compiles one peer's workloads in parallel threads, then runs them on request."""

    def __init__(self, attend: Attend, todo: Mapping[Workload, Sequence[str]]) -> None:
        """`todo` names the passes of each workload."""
        self._attend = attend
        device = jax.devices()[0]
        self.on_gpu = device.platform == "gpu"
        self.description = f"{device.device_kind}, JAX {jax.__version__}"
        inputs = {w: make_inputs(w) for w in todo}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._programs: dict[tuple[Workload, str], Future[_Programs]] = {
                (w, name): pool.submit(self._compile, w, name, inputs[w])
                for w, passes in todo.items()
                for name in passes
            }
            self._masks = {
                w: pool.submit(_compile_dropout_mask, w)
                for w in todo
                if w.dropout and attend is ours
            }

    def _untimed(self, w: Workload, fixed: Arrays) -> dict[str, Array]:
        """Adds what a model would have at hand before the call."""
        fixed = dict(fixed)
        if w.dropout:
            fixed["dropout_key"] = _DROPOUT_KEY
        if self._attend is cudnn and w.bias == "alibi":
            fixed["bias"] = jax.jit(lambda x: _dense_bias(w, x).astype(w.dtype))(fixed)
        if self._attend is cudnn and w.prefix:
            fixed["mask"] = jax.jit(lambda x: _dense_mask(w, x))(fixed)
        return fixed

    def _compile(self, w: Workload, name: str, inputs: Inputs) -> _Programs:
        def forward(learned: Arrays, fixed: Arrays) -> Arrays:
            return {"out": self._attend(w, {**learned, **fixed})}

        def training(learned: Arrays, fixed: Arrays, cotangent: Array) -> Arrays:
            results, pull_back = jax.vjp(lambda learned: forward(learned, fixed), learned)
            # In a model the cotangent depends on the output, so XLA cannot fuse the two passes.
            results, cotangent = jax.lax.optimization_barrier((results, cotangent))
            return results | pull_back({"out": cotangent})[0]

        fixed = jax.eval_shape(lambda fixed: self._untimed(w, fixed), inputs.fixed)
        if name == "forward":
            timed = jax.jit(forward).lower(inputs.learned, fixed).compile()
        else:
            timed = jax.jit(training).lower(inputs.learned, fixed, inputs.cotangent).compile()
        return _Programs(timed, jax.jit(check.last_head).lower(timed.out_info).compile())

    def bind(self, w: Workload, inputs: Inputs) -> Callable[[str, np.ndarray], partial[Arrays]]:
        """Moves the inputs to the device. A pass's name and a cotangent then give its call."""
        arrays = jax.device_put((inputs.learned, self._untimed(w, inputs.fixed)))

        def call_with(name: str, cotangent: np.ndarray) -> partial[Arrays]:
            extra = [jax.device_put(cotangent)] if name == "training" else []
            return partial(self._programs[w, name].result().timed, *arrays, *extra)

        return call_with

    def release_memory(self) -> None:
        """JAX cannot shrink its pool."""

    def dropout_mask(self, w: Workload) -> np.ndarray | None:
        return np.asarray(self._masks[w].result()(_DROPOUT_KEY)) if w in self._masks else None

    def run(self, call: partial[Arrays]) -> Arrays:
        return jax.block_until_ready(call())

    def sample(self, w: Workload, name: str, call: partial[Arrays]) -> Arrays:
        """Runs the call, and fetches what is checked."""
        return jax.device_get(self._programs[w, name].result().last_head(call()))

    def start_profiler(self) -> None:
        """Its first use takes seconds, which every other process would wait for."""
        self.kernel_times(partial(jax.jit(lambda x: {"out": -x}), np.ones(8, np.float32)), 2)

    @staticmethod
    def kernel_times(call: partial[Arrays], repeats: int) -> list[tuple[str, float]]:
        """The name and microseconds of each kernel that `repeats` calls launch, after a warm-up."""
        from jax.experimental.mosaic.gpu import profiler

        # Attaching CUPTI anew each time would take longer than most timings.
        cupti = profiler.Cupti(finalize=False)
        runs: Any = cupti.measure(call.func, aggregate=False, iterations=repeats)(*call.args)[1]
        return [(name, 1e3 * milliseconds) for run in runs for name, milliseconds in run]


def _compile_dropout_mask(w: Workload) -> jax.stages.Compiled:
    def sample(key: Array) -> Array:
        mask = jax_flash.dropout_mask(key, w.dropout, (w.batch, w.heads, w.length, w.length))
        return mask[-1, -1][check.sampled_rows(w)]

    return jax.jit(sample).lower(_DROPOUT_KEY).compile()
