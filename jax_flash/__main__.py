"""Reports the environment, checks attention against the reference, and times a few shapes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_flash
from jax_flash.cuda.compiler import cache_folder
from jax_flash.cuda.device import target
from jax_flash.problem import Inputs, Problem

_PACKAGES = (
    "jax_flash jax jaxlib jax-cuda13-plugin jax-cuda12-plugin cuda-bindings nvidia-cuda-nvrtc "
    "nvidia-cuda-nvrtc-cu12 nvidia-cuda-cccl nvidia-cuda-cccl-cu12 flax equinox"
).split()
SETTINGS = ("JAX_FLASH_CACHE_DIR", "JAX_FLASH_ARCH", "JAX_FLASH_KERNELS", "JAX_FLASH_SHARED_KB")
_RESULTS = ("output", "dq", "dk", "dv")
# No tile size divides it.
_CHECKED_LENGTH = 333
_SECONDS_PER_TIMING = 0.1


@dataclasses.dataclass(frozen=True)
class Trial:
    """Causal attention with one dtype and head dim, so that all its shapes share their kernels."""

    dtype: str
    heads: int
    head_dim: int
    # The batch of each makes up as many tokens as the longest has.
    lengths: tuple[int, ...]
    # On the largest error, as a share of the largest value.
    tolerance: float


_ON_KERNELS = Trial("bfloat16", 16, 128, (1024, 4096, 16384), 2**-6)
_ON_CPU = Trial("float32", 4, 64, (256, 1024), 1e-5)
_ELSEWHERE = Trial("bfloat16", 8, 128, (1024, 4096), 2**-6)


def choose_backend(device: Any) -> tuple[str, Trial]:
    """Says which backend `attention` takes on this device, and why."""
    if "cuda" not in device.client.platform_version.lower():
        text = f"XLA path, because JAX's default device ({device.platform}) is not an NVIDIA GPU"
        if shutil.which("nvidia-smi"):
            text += ". To use this machine's GPU, install the cuda13 or cuda12 extra"
        return text, _ON_CPU if device.platform == "cpu" else _ELSEWHERE

    from jax_flash.cuda.backend import why_unsupported

    trial, gpu = _ON_KERNELS, target()
    x: Any = jax.ShapeDtypeStruct((1, trial.lengths[-1], trial.heads, trial.head_dim), trial.dtype)
    if reason := why_unsupported(Problem(x.dtype), Inputs(x, x, x)):
        return f"XLA path, because {reason}", _ELSEWHERE
    family = "wgmma and mma.sync" if gpu.has_wgmma else "mma.sync"
    return (
        f"CUDA kernels ({family}), because the device is an NVIDIA GPU: {gpu.arch}, "
        f"{gpu.multiprocessors} multiprocessors, {gpu.shared_bytes // 1024} KB of shared memory"
    ), trial


def _report_environment() -> Trial:
    def line(name: str, text: object) -> None:
        print(f"{name:<10}{text}", flush=True)

    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    line("Package", Path(jax_flash.__file__).parent)
    line("Versions", ", ".join(versions))
    settings = [f"{name}={os.environ[name]}" for name in SETTINGS if name in os.environ]
    line("Settings", " ".join(settings) or "none")
    line("Cache", cache_folder())
    device = jax.local_devices()[0]
    line("Device", f"{device.device_kind} ({jax.local_device_count()} visible)")
    text, trial = choose_backend(device)
    line("Backend", text)
    return trial


def _forward(attention: Callable[..., Array], length: int, *arrays: Array) -> Array:
    """Takes q, k and v as (tokens, N, H), so that the same arrays serve every length."""
    inputs = (x.reshape(-1, length, *x.shape[1:]) for x in arrays[:3])
    return attention(*inputs, is_causal=True).reshape(arrays[0].shape)


def _training(attention: Callable[..., Array], length: int, *arrays: Array) -> tuple[Array, ...]:
    out, pull_back = jax.vjp(functools.partial(_forward, attention, length), *arrays[:3])
    return out, *pull_back(arrays[3])


def _compile(function: Callable[..., Any], *arguments: Any) -> Any:
    # Tuning the reference's matrix products would take longer than all the rest.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0}
    return jax.jit(function).lower(*arguments).compile(options)


def check(trial: Trial) -> bool:
    shape = 4, 2 * _CHECKED_LENGTH, trial.heads, trial.head_dim
    arrays = list(np.random.default_rng(0).standard_normal(shape, np.float32).astype(trial.dtype))

    def run(attention: Callable[..., Array]) -> list[np.ndarray]:
        step = _compile(functools.partial(_training, attention, _CHECKED_LENGTH), *arrays)
        return [np.asarray(x, np.float32) for x in step(*arrays)]

    with ThreadPoolExecutor() as pool:
        ours, expected = pool.map(run, (jax_flash.attention, jax_flash.reference_attention))
    errors = [abs(x - y).max() / abs(y).max() for x, y in zip(ours, expected, strict=True)]
    passed = all(error <= trial.tolerance for error in errors)
    print(f"\nCheck against reference_attention, {trial.dtype}: {'passed' if passed else 'FAILED'}")
    figures = ", ".join(f"{name} {x:.1e}" for name, x in zip(_RESULTS, errors, strict=True))
    print(f"Largest error over largest value: {figures} (limit {trial.tolerance:.1e})", flush=True)
    return passed


def _seconds(step: Callable[..., Any], arrays: list[Array]) -> float:
    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = step(*arrays)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    mean(1)
    return mean(min(20, 1 + int(_SECONDS_PER_TIMING / mean(1))))


def _report_timings(trial: Trial) -> None:
    tokens = max(trial.lengths)
    # Repeating a short stretch is far quicker than drawing or compiling for them all.
    shape = 4, 256, trial.heads, trial.head_dim
    stretches = np.random.default_rng(0).standard_normal(shape, np.float32).astype(trial.dtype)
    arrays = [jnp.asarray(np.tile(x, (tokens // len(x), 1, 1))) for x in stretches]
    functions = [
        functools.partial(step, jax_flash.attention, length)
        for length in trial.lengths
        for step in (_forward, _training)
    ]
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(lambda function: _compile(function, *arrays), functions))

    print(f"\nCausal attention, {trial.dtype}, by the wall clock")
    print(f"{'batch, length, heads, dim':<26}{'forward':>28}{'forward and backward':>28}")
    for length, forward, training in zip(trial.lengths, steps[::2], steps[1::2], strict=True):
        row = f"{tokens // length}, {length}, {trial.heads}, {trial.head_dim}".ljust(26)
        # Over half the pairs: two products in the forward pass, and five in the backward.
        for step, products in (forward, 2), (training, 7):
            seconds = _seconds(step, arrays)
            rate = products * tokens * length * trial.heads * trial.head_dim / seconds
            row += f"{seconds * 1e3:9.2f} ms{rate / 1e9:8,.0f} GFLOP/s"
        print(row, flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_flash", description=__doc__)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="log each kernel's configuration and compile"
    )
    if parser.parse_args(arguments).verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("jax_flash").setLevel(logging.DEBUG)
    try:
        trial = _report_environment()
        if not check(trial):
            return 1
        _report_timings(trial)
    except (RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
