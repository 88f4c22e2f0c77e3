"""The peers that run in PyTorch. Each takes a workload's arrays and returns what is timed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import check, workloads
from benchmarks.workloads import Arrays, Inputs, Workload, make_inputs

Attend = Callable[[], torch.Tensor]

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fa3(w: Workload, x: Arrays) -> Attend:
    from fa3_fwd_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

    qkv = x["query"], x["key"], x["value"]
    if w.decoding:
        return lambda: flash_attn_with_kvcache(*qkv, cache_seqlens=x.get("lengths"))
    if not w.median_document:
        return lambda: flash_attn_func(*qkv, causal=w.causal, softcap=w.softcap)
    host_bounds, longest = workloads.document_bounds(w)
    bounds = _to_device(host_bounds)
    return lambda: flash_attn_varlen_func(
        *(array.flatten(0, 1) for array in qkv), bounds, bounds, longest, longest, causal=w.causal
    ).unflatten(0, (w.batch, w.length))


def _sdpa(backend: SDPBackend, w: Workload, x: Arrays) -> Attend:
    options: dict[str, Any] = {"is_causal": w.causal}
    if w.bias or w.prefix:
        h = torch.arange(w.heads, device=_DEVICE)[:, None, None]
        j = torch.arange(w.length, device=_DEVICE)
        bias = w.bias_function(x)(h, j[:, None], j) if w.bias else torch.zeros(1, 1, 1).to(_DEVICE)
        bias = torch.where(w.visible(x, 0, j[:, None], j), bias, -torch.inf)
        options = {"attn_mask": bias[None].to(x["query"].dtype)}

    def attend() -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *_heads_first(x), dropout_p=w.dropout, enable_gqa=w.kv_heads < w.heads, **options
            ).transpose(1, 2)

    return attend


fa2 = partial(_sdpa, SDPBackend.FLASH_ATTENTION)
cudnn = partial(_sdpa, SDPBackend.CUDNN_ATTENTION)


def flex(w: Workload, x: Arrays) -> Attend:
    block_mask = None
    if w.is_masked:
        batch = w.batch if w.median_document else None
        block_mask = create_block_mask(
            lambda b, h, i, j: w.visible(x, b, i, j), batch, None, w.length, w.length, _DEVICE
        )

    def attend() -> torch.Tensor:
        softcap, bias = w.softcap, w.bias_function(x) if w.bias else None

        def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            if softcap:
                score = softcap * torch.tanh(score / softcap)
            return score if bias is None else score + bias(h, i, j)

        return _compiled_flex()(
            *_heads_first(x), score_mod, block_mask, enable_gqa=w.kv_heads < w.heads
        ).transpose(1, 2)

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    # Past its limit of recompiles, PyTorch would quietly fall back to an unfused version.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _heads_first(x: Arrays) -> list[torch.Tensor]:
    return [x[name].transpose(1, 2) for name in ("query", "key", "value")]


def _to_device(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(_DEVICE)
    return torch.from_numpy(array).to(_DEVICE)


class Runner:
    """Has the methods of `jax_peers.Runner`."""

    def __init__(
        self,
        build: Callable[[Workload, Arrays], Attend],
        todo: Mapping[Workload, Sequence[str]],
    ) -> None:
        self._build = build
        self.on_gpu = _DEVICE == "cuda"
        device = torch.cuda.get_device_name() if self.on_gpu else "cpu"
        self.description = f"{device}, PyTorch {torch.__version__}"
        torch.set_float32_matmul_precision("high")  # TF32, as in JAX
        # PyTorch compiles at the first call. What fails here is reported when it fails again.
        for w, passes in todo.items():
            with contextlib.suppress(Exception):
                inputs = make_inputs(w)
                for name in passes:
                    self.run(self.bind(w, inputs)(name, inputs.cotangent))
        self.release_memory()

    def bind(self, w: Workload, inputs: Inputs) -> Callable[[str, np.ndarray], partial[Arrays]]:
        learned = {name: _to_device(x).requires_grad_() for name, x in inputs.learned.items()}
        attend = self._build(w, learned | {name: _to_device(x) for name, x in inputs.fixed.items()})

        def call(name: str, cotangent: torch.Tensor) -> Arrays:
            with torch.set_grad_enabled(name == "training"):
                out = attend()
            if name == "forward":
                return {"out": out}
            gradients = torch.autograd.grad(out, list(learned.values()), cotangent)
            return {"out": out, **dict(zip(learned, gradients, strict=True))}

        return lambda name, cotangent: partial(call, name, _to_device(cotangent))

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def dropout_mask(self, w: Workload) -> None:
        return None

    def run(self, call: partial[Arrays]) -> Arrays:
        results = call()
        if self.on_gpu:
            torch.cuda.synchronize()
        return results

    def sample(self, w: Workload, name: str, call: partial[Arrays]) -> Arrays:
        def fetch(x: torch.Tensor) -> np.ndarray:
            if x.dtype == torch.bfloat16:
                return x.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
            return x.cpu().numpy()

        return {name: fetch(x.detach()) for name, x in check.last_head(call()).items()}

    def start_profiler(self) -> None:
        self.kernel_times(partial(torch.ones, 8, device=_DEVICE), 2)

    def kernel_times(self, call: partial[Any], repeats: int) -> list[tuple[str, float]]:
        self.run(call)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
        # JAX's profiler sees no copies or fills either.
        return [
            (event.name, event.time_range.elapsed_us())
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
            and not event.name.startswith(("Memcpy", "Memset"))
        ]
