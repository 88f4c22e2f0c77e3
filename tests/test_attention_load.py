"""The same bits over a long run, and beside other work that holds most of the GPU."""

import contextlib
import ctypes
import gc
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, bfloat16, normal
from harness.calls import attention_on, stage
from harness.device_calls import device_call
from harness.options import band, documents, dropout

from jax_flash.cuda import device
from jax_flash.cuda.compiler import compile_kernel

driver = pytest.importorskip("cuda.bindings.driver")

# A block takes all of a multiprocessor's shared memory, until the host releases it or 20 s pass.
OCCUPY = """
struct Flags { int released, gave_up, started[1024]; };
__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
extern "C" __global__ void occupy(volatile Flags* flags) {
  flags->started[blockIdx.x] = 1;
  for (const long long start = now(); !flags->released; __nanosleep(100'000)) {
    if (now() - start > 20'000'000'000) {
      flags->gave_up = 1;
      return;
    }
  }
}
"""


def checked(returned):
    status, *values = returned
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


@contextlib.contextmanager
def occupying(multiprocessors):
    """Holds them from another stream of JAX's own context. Fails if the body had to outwait it."""
    gpu = device._local()
    context = checked(driver.cuDevicePrimaryCtxRetain(jax.devices()[0].local_hardware_id))
    checked(driver.cuCtxSetCurrent(context))
    module = checked(driver.cuModuleLoadData(compile_kernel(OCCUPY, "occupy", gpu.arch).cubin))
    kernel = checked(driver.cuModuleGetFunction(module, b"occupy"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, limit, gpu.shared_bytes))
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    address = int(checked(driver.cuMemAllocHost(4 * 1026)))
    flags = np.ctypeslib.as_array((ctypes.c_int32 * 1026).from_address(address))
    flags[:] = 0

    grid, arguments = (multiprocessors, 1, 1, 1, 1, 1), ((address,), (ctypes.c_void_p,))
    checked(driver.cuLaunchKernel(kernel, *grid, gpu.shared_bytes, stream, arguments, 0))
    try:
        while flags[2:].sum() < multiprocessors and not flags[1]:
            time.sleep(0.001)
        yield
    finally:
        flags[0] = 1
        checked(driver.cuStreamSynchronize(stream))
    assert not flags[1], "the work did not finish until the other kernel had left"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("N", "K", "H", "options"),
    [
        (6, 3, 64, {}),
        (6, 3, 128, {"is_causal": True}),
        (12, 12, 128, {"is_causal": True}),
        (6, 3, 128, {"is_causal": True, "segment_ids": documents([700, 1, 2299], [3000])}),
        (6, 3, 64, band([0, 200], 500, 100, [3000, 2500], [2222, 3000]) | dropout()),
    ],
    ids=["dense", "causal", "reversed", "documents", "window"],
)
def test_backward_finishes_on_whatever_multiprocessors_are_free(backend, family, N, K, H, options):
    function, arguments = stage(
        attention_on(backend), device_call(2, 3000, 3000, N, K, H, **options)
    )
    function, arguments = jax.jit(function), jax.device_put(arguments)
    # Loading a kernel or growing JAX's pool would wait for the whole GPU, so those come first.
    alone, _ = jax.device_get([function(*arguments) for _ in range(2)])
    total = device.target().multiprocessors
    for free in (1, 5, total // 2):
        with occupying(total - free):
            results = jax.block_until_ready(function(*arguments))
        assert_same_bits(jax.device_get(results), alone)
        del results


def mixed_calls():
    """By family."""
    window = band([0, 200], 500, 100, [1500, 1250], [1111, 1700]) | dropout()
    ids = documents([700, 1, 799], [1500])
    yield "default", device_call(4, 1024, 1024, 8, 8, 64)
    yield "default", device_call(8, 1024, 1024, 8, 8, 128, is_causal=True)
    yield "default", device_call(1, 4099, 4099, 4, 1, 128, is_causal=True)
    yield "default", device_call(2, 1500, 1700, 6, 3, 64, **window)
    yield "default", device_call(2, 1500, 1500, 4, 2, 128, is_causal=True, segment_ids=ids)
    yield "default", device_call(2, 700, 700, 4, 2, 256, is_causal=True)
    yield "default", device_call(9, 197, 197, 6, 6, 64, bias=normal(0, (197, 197), bfloat16))
    yield "default", device_call(3, 1, 5000, 8, 8, 64)
    yield "sm80", device_call(4, 1024, 1024, 8, 8, 64)
    yield "sm80", device_call(1, 2051, 2051, 4, 1, 128, is_causal=True)
    yield "sm80", device_call(2, 1500, 1700, 6, 3, 64, **window)


def counting_differences(backend, call):
    """Returns a step, which adds to a count the results that differ from those of its first run."""
    function, arguments = stage(attention_on(backend), call)
    function, arguments = jax.jit(function), jax.device_put(arguments)
    first = function(*arguments)

    @jax.jit
    def add(count, results, first):
        return count + sum(jnp.any(results[x] != first[x]).astype(count.dtype) for x in first)

    return lambda count: add(count, function(*arguments), first)


def memory_in_use():
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE"), jax.devices()[0].memory_stats()[
        "bytes_in_use"
    ]


@pytest.mark.large
def test_10000_steps_keep_their_bits_and_their_memory(backend, monkeypatch):
    steps = []
    for family, call in mixed_calls():
        if family == "sm80":
            monkeypatch.setenv("JAX_FLASH_KERNELS", family)
        steps.append(counting_differences(backend, call))

    random, differences, memory = np.random.default_rng(0), jnp.int32(0), []
    for _ in range(11):
        for choice in random.integers(len(steps), size=1000):
            differences = steps[choice](differences)
        assert differences.item() == 0
        memory.append(memory_in_use())
    # The first thousand fill the pools.
    host_growth, device_growth = np.subtract(memory[-1], memory[0])
    print(f"over 10,000 steps the host grew by {host_growth} bytes, the GPU by {device_growth}")
    assert host_growth < 4 << 20
    assert device_growth <= 0
