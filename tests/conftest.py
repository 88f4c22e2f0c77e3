"""Sets JAX up for the tests, and runs each test that takes `backend` on every backend present."""

import os

# Parallel workers share the GPU and the cores. These are read when the libraries load.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("harness")

# After any of these, every later use of the GPU by the process fails too.
FATAL_GPU_ERRORS = ("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "LAUNCH_FAILED")
gpu_is_lost = False


def has_nvidia_gpu():
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def pytest_addoption(parser):
    parser.addoption("--long-sweep", action="store_true", help="draw over 500 calls on the GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; runs on the kernels alone")
    config.addinivalue_line("markers", "large: as gpu, and takes gigabytes, so run in one process")
    config.addinivalue_line("markers", "promotes: its own code needs JAX's implicit promotion")
    config.addinivalue_line("markers", "xla_only: is about the XLA path, or what only it takes")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", ["xla", "cuda"], indirect=True)


@pytest.fixture
def backend(request):
    """The `implementation` to pass."""
    return request.param


@pytest.fixture
def use_family(monkeypatch):
    """Takes "sm80" or "default", and holds for the functions that the test goes on to `jit`."""
    return lambda name: name == "sm80" and monkeypatch.setenv("JAX_FLASH_KERNELS", name)


@pytest.fixture(params=["default", "sm80"])
def family(request, use_family):
    """Runs a test on each family of kernels."""
    use_family(request.param)
    return request.param


def pytest_collection_modifyitems(items):
    """Drops the pairs of test and backend that do not apply, and skips what needs a missing GPU."""
    kept = []
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        needs_gpu = bool(marks & {"gpu", "large"})
        if backend == "xla" and needs_gpu:
            continue
        if backend == "xla" and item.callspec.params.get("family") == "sm80":
            continue
        if backend == "cuda" and ("xla_only" in marks or not (needs_gpu or has_nvidia_gpu())):
            continue
        if needs_gpu and not has_nvidia_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        kept.append(item)
    items[:] = kept


def pytest_runtest_logreport(report):
    global gpu_is_lost
    if report.failed and any(f"CUDA_ERROR_{e}" in report.longreprtext for e in FATAL_GPU_ERRORS):
        gpu_is_lost = True


def pytest_runtest_logfinish():
    # xdist replaces the worker, so that one fault is not reported by a hundred other tests.
    if gpu_is_lost and "PYTEST_XDIST_WORKER" in os.environ:
        os._exit(1)
