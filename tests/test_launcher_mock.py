"""Runs the real launcher on the CPU backend against a mock driver, in a process of its own."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash.cuda import launch as launching
from jax_flash.cuda.launch import Result, TensorMap, launch

SOURCE = """
struct alignas(64) Map { char opaque[128]; };
struct Params {
  long long size; int small; float real; const void* operand; void* absent;
  void* zeroed; void* updated; Map maps[3];
};
extern "C" __global__ void mocked(const __grid_constant__ Params p) {}
"""


def run_scenario(driver_path):
    from jax_flash import _launcher

    # Once loaded, the mock is what the name libcuda.so.1 refers to in this process.
    driver = ctypes.CDLL(driver_path)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    stages = (_launcher.handler()[stage] for stage in ("initialize", "execute"))
    driver.set_launcher(*(ctypes.c_void_p(unwrap(capsule, None)) for capsule in stages))
    jax.ffi.register_ffi_target(launching.FFI_TARGET, jax.ffi.pycapsule(driver.launch_with_stream))
    x = jnp.ones((2, 5, 3, 64), jnp.bfloat16)

    def call(threads=128, shared_bytes=1000):
        zeroed = Result((7, 8), np.float32, zeroed=True)
        updated = Result((3,), np.int32, initial=jnp.arange(3, dtype=np.int32))
        params = dict(
            size=np.int64(448),
            small=np.int32(-2),
            real=np.float32(1.5),
            operand=x,
            absent=None,
            zeroed=zeroed,
            updated=updated,
            maps=[
                TensorMap(x, x.shape, (1, 16, 1, 64), 128),
                TensorMap(None, (), (), 0),
                TensorMap(zeroed, (7, 8), (2, 4), 0),
            ],
        )
        sizes = dict(blocks=70_000, threads=threads, shared_bytes=shared_bytes)
        try:
            arrays = launch(SOURCE, "mocked", params, **sizes)
            jax.block_until_ready(list(arrays.values()))
            report = dict(
                addresses=[a.unsafe_buffer_pointer() for a in (x, arrays[zeroed], arrays[updated])],
                zeroed=arrays[zeroed].tolist(),
                updated=arrays[updated].tolist(),
            )
        except Exception as error:
            report = dict(error=str(error))
        print(json.dumps(dict(call="return", **report)), flush=True)

    call()
    call(shared_bytes=500)
    call(shared_bytes=100_000)
    call(shared_bytes=1_000_000)
    call(threads=2000)
    call()
    launching._VERSION += 1
    call()


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """For each launch of the scenario, the driver's calls by name."""
    pathfinder = pytest.importorskip("cuda.pathfinder")
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    includes = jax.ffi.include_dir(), pathfinder.find_nvidia_header_directory("cudart")
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver]
        + [Path(__file__).with_name("mock_driver.cc"), *(f"-I{folder}" for folder in includes)],
        check=True,
    )
    settings = dict(
        JAX_PLATFORMS="cpu", JAX_FLASH_ARCH="sm_90a", PYTHONPATH=os.pathsep.join(sys.path)
    )
    output = subprocess.check_output([sys.executable, __file__, driver], env=os.environ | settings)
    found = [{}]
    for line in map(json.loads, output.splitlines()):
        call = line.pop("call")
        found[-1].setdefault(call, []).append(line)
        if call == "return":
            found.append({})
    return found


def test_struct_holds_scalars_pointers_and_tensor_maps(launches):
    (launched,), (returned,) = launches[0]["launch"], launches[0]["return"]
    x, zeroed, updated = returned["addresses"]
    scalars = int.from_bytes(np.int32(-2).tobytes() + np.float32(1.5).tobytes(), "little")
    assert launched["words"][:8] == [448, scalars, x, 0, zeroed, updated, 0, 0]
    assert launched["words"][8:] == [x] * 16 + [0] * 16 + [zeroed] * 16
    assert launched["sizes"] == [70_000, 128, 1000]


def test_tensor_maps_reach_the_driver_innermost_axis_first(launches):
    bfloat16, float32, swizzle_128 = 9, 7, 3
    first, second = launches[0]["encode"]
    assert first == dict(
        type=bfloat16,
        swizzle=swizzle_128,
        shape=[64, 3, 5, 2],
        strides=[128, 384, 1920],
        box=[64, 1, 16, 1],
        steps=[1] * 4,
    )
    assert second == dict(
        type=float32, swizzle=0, shape=[8, 7], strides=[32], box=[4, 2], steps=[1, 1]
    )


def test_results_start_as_asked(launches):
    (returned,) = launches[0]["return"]
    assert launches[0]["memset"] == [dict(address=returned["addresses"][1], bytes=7 * 8 * 4)]
    assert not np.any(returned["zeroed"])
    assert returned["updated"] == [0, 1, 2]


def test_kernel_is_loaded_once_and_its_shared_limit_only_grows(launches):
    def all_of(name):
        return [call for calls in launches for call in calls.get(name, [])]

    assert all_of("load") == [dict(format="ELF")]
    assert all_of("find") == [dict(name="mocked")]
    assert all_of("allow_shared") == [dict(bytes=1000), dict(bytes=100_000)]


def test_kernel_is_loaded_before_the_program_starts(launches):
    """Later, a collective may be running, and loading could deadlock with it."""
    order = ["load", "find", "allow_shared", "initialized", "memset", "encode", "launch", "return"]
    assert list(launches[0]) == order


def test_failures_name_their_cause_and_leave_the_launcher_usable(launches):
    too_much_shared, too_many_threads, after, newer = (c["return"][0] for c in launches[3:7])
    assert "cuFuncSetAttribute returned CUDA_ERROR_INVALID_VALUE" in too_much_shared["error"]
    assert "1000000 bytes of shared memory" in too_much_shared["error"]
    assert "could not launch mocked (70000 blocks of 2000 threads" in too_many_threads["error"]
    assert "cuLaunchKernel" in too_many_threads["error"]
    assert "error" not in after
    assert f"lowered for version {launching._VERSION + 1}" in newer["error"]


if __name__ == "__main__":
    run_scenario(sys.argv[1])
