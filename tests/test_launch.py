"""Describing a kernel's struct, lowering its launch and, on a GPU, running it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash.cuda.compiler import CompileError
from jax_flash.cuda.device import Target, target
from jax_flash.cuda.launch import FFI_TARGET, Result, TensorMap, launch

pytest.importorskip("cuda.bindings")

SCALE = """
struct Term { const float* data; long long stride; float factor; };
struct Params { int count; Term terms[2]; const float* absent; float* total; int* visits; };
extern "C" __global__ void scale(const __grid_constant__ Params p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.count || p.absent) return;
  for (const Term& term : p.terms) p.total[i] += term.factor * term.data[i * term.stride];
  atomicAdd(p.visits, 1);
}
"""

# Loads one box that hangs over the array's end, and writes it out as it lies in shared memory.
LOAD_BOX = """
#include <cuda/ptx>
struct alignas(64) TensorMap { char opaque[128]; };
struct Params { float* out; TensorMap unused, map; };
extern "C" __global__ void load_box(const __grid_constant__ Params p) {
  using namespace cuda::ptx;
  extern __shared__ __align__(1024) float tile[];
  auto* barrier = reinterpret_cast<cuda::std::uint64_t*>(tile + 256);
  if (threadIdx.x == 0) {
    mbarrier_init(barrier, 1);
    fence_proxy_async();
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, barrier, 1024);
    const int corner[] = {32, 1, 4};
    cp_async_bulk_tensor(space_cluster, space_global, tile, &p.map, corner, barrier);
  }
  __syncthreads();
  while (!mbarrier_try_wait_parity(barrier, 0)) {}
  p.out[threadIdx.x] = tile[threadIdx.x];
}
"""


def ones(size):
    return jnp.ones(size, np.float32)


def scale_params(x, start):
    return dict(
        count=np.int32(start.size),
        terms=[dict(data=x, stride=np.int64(i), factor=np.float32(10**i)) for i in (1, 2)],
        absent=None,
        total=Result(start.shape, np.float32, initial=start),
        visits=Result((1,), np.int32, zeroed=True),
    )


def launch_scale(params, threads=32, shared_bytes=0):
    return launch(SCALE, "scale", params, blocks=4, threads=threads, shared_bytes=shared_bytes)


def scale(x, start, **sizes):
    params = scale_params(x, start)
    arrays = launch_scale(params, **sizes)
    return arrays[params["total"]], arrays[params["visits"]]


def load_box(x, swizzle):
    out = Result((8, 32), np.float32)
    tensor_map = TensorMap(x, (10, 3, 64), (8, 1, 32), swizzle)
    params = dict(out=out, unused=TensorMap(None, (), (), 0), map=tensor_map)
    return launch(LOAD_BOX, "load_box", params, blocks=1, threads=256, shared_bytes=100_000)[out]


def lower_for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")


def test_setting_names_the_target(monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90")
    assert target() == Target("sm_90a", 132, 232448)
    monkeypatch.setenv("JAX_FLASH_ARCH", "hopper")
    with pytest.raises(ValueError, match="JAX_FLASH_ARCH must be one of.*sm_90a"):
        target()


def test_lowers_without_a_gpu_and_passes_a_repeated_array_once(hopper):
    text = lower_for_cuda(scale, ones(200), ones(100))
    assert f"@{FFI_TARGET}(%arg0, %arg1)" in text
    assert "output_tuple_indices = [0], operand_index = 1" in text
    assert FFI_TARGET in lower_for_cuda(lambda x: load_box(x, 128), ones(1920))


def test_values_and_sizes_do_not_change_the_kernel(hopper):
    texts = [lower_for_cuda(scale, ones(size), ones(size)) for size in (10, 20)]
    assert len({re.search(r'digest = "(\w+)"', text)[1] for text in texts}) == 1


def test_results_vary_as_the_operands_do(hopper):
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    varying = []

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    def sharded(x, start):
        results = scale(x, start)
        varying.extend(jax.typeof(result).manual_axis_type.varying for result in results)
        return results

    total, _ = jax.eval_shape(sharded, ones(400), ones(100))
    assert total.shape == (200,)
    assert varying == [{"a"}, {"a"}]


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda p: p | dict(count=np.int64(1)), "Params.count is described as 8 bytes"),
        (lambda p: dict(reversed(p.items())), "Params.visits is described as 8 bytes at offset 0"),
        (lambda p: p | dict(extra=None), 'no member "extra"'),
        (lambda p: dict(list(p.items())[:-1]), "Params has another size"),
    ],
)
def test_description_is_checked_against_the_struct(hopper, change, message):
    with pytest.raises(CompileError, match=message):
        launch_scale(change(scale_params(ones(2), ones(1))))


def test_python_numbers_are_refused():
    with pytest.raises(TypeError, match=r"Params\.terms\[0\] has no C type"):
        launch_scale(dict(terms=[1]))


@pytest.mark.parametrize(
    "shape, box, swizzle, message",
    [
        ((8, 128), (8, 32), 0, "within its buffer"),
        ((8, 6), (8, 4), 0, "rows in units of 16"),
        ((8, 64), (512, 4), 0, "1 to 256"),
        ((8, 64), (8, 64), 128, "no wider than the swizzle"),
        ((8, 64), (32,), 0, "axes in both"),
    ],
)
def test_bad_tensor_maps_are_refused_while_tracing(shape, box, swizzle, message):
    with pytest.raises(ValueError, match=message):
        TensorMap(ones(512), shape, box, swizzle)


@pytest.mark.gpu
def test_local_gpu_is_the_default_target(monkeypatch):
    monkeypatch.delenv("JAX_FLASH_ARCH", raising=False)
    device = jax.devices()[0]
    assert target().arch.startswith("sm_" + device.compute_capability.replace(".", ""))
    assert target().multiprocessors == device.core_count > 0


@pytest.mark.gpu
def test_runs_repeatedly_with_aliased_and_zeroed_results():
    @jax.jit
    def chain(x, total):
        counts = []
        for _ in range(8):  # enough calls for XLA to form a command buffer
            total, visits = scale(x, total)
            counts.append(visits)
        return total, jnp.concatenate(counts)

    for step in range(3):
        x, start = np.arange(200, dtype=np.float32) + step, ones(100)
        total, counts = chain(x, start)
        np.testing.assert_array_equal(total, 1 + 8 * (10 * x[:100] + 100 * x[::2]))
        np.testing.assert_array_equal(counts, 100)
        np.testing.assert_array_equal(start, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [0, 128])
def test_tensor_map_loads_a_box(swizzle):
    if float(jax.devices()[0].compute_capability) < 9:
        pytest.skip("needs TMA")
    x = np.arange(1920, dtype=np.float32)
    want = np.zeros((8, 32), np.float32)
    want[:6] = x.reshape(10, 3, 64)[4:, 1, 32:]
    if swizzle:
        rows, chunks = np.ogrid[:8, :8]
        want = want.reshape(8, 8, 4)[rows, chunks ^ rows].reshape(8, 32)
    np.testing.assert_array_equal(load_box(jnp.asarray(x), swizzle), want)


@pytest.mark.gpu
def test_failed_launch_names_its_cause():
    with pytest.raises(Exception, match="scale.*2048 threads.*cuLaunchKernel returned CUDA_ERROR"):
        jax.block_until_ready(scale(ones(200), ones(100), threads=2048))


@pytest.mark.gpu
def test_xla_loads_kernels_before_it_runs_any_of_a_program():
    """So even a branch that is not taken fails for a kernel that cannot be loaded."""

    @jax.jit
    def branch(taken, x):
        return jax.lax.cond(
            taken, lambda: scale(x, x[:100], shared_bytes=10**6)[0], lambda: x[100:]
        )

    with pytest.raises(Exception, match="cuFuncSetAttribute"):
        jax.block_until_ready(branch(False, ones(200)))
