"""NVRTC, and the caches in front of it."""

import logging
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_flash.cuda import compiler
from jax_flash.cuda.compiler import CompileError, compile_kernel

pytest.importorskip("cuda.bindings")

SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FLASH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_compiled", {})
    return tmp_path / "cache"


@pytest.fixture
def compiles(caplog):
    caplog.set_level(logging.INFO, "jax_flash")
    return lambda: sum(message.startswith("Compiled") for message in caplog.messages)


def as_in_a_new_process(source=SOURCE, arch="sm_90a"):
    compiler._compiled.clear()
    return compile_kernel(source, "fill", arch)


def test_compiles_against_cccl_and_the_runtime_headers():
    includes = "#include <cuda/ptx>\n#include <cuda/std/limits>\n#include <cuda_bf16.h>\n"
    kernel = as_in_a_new_process(includes + SOURCE)
    assert kernel.cubin.startswith(b"\x7fELF")
    assert "registers" in kernel.log


def test_failure_carries_the_compilers_message(cache):
    with pytest.raises(CompileError, match='(?s)fill.*"missing" is undefined'):
        as_in_a_new_process(SOURCE.replace("1", "missing"))
    assert not cache.exists()


def test_disk_cache_keeps_the_cubin_and_the_log_privately(cache, compiles):
    assert as_in_a_new_process() == as_in_a_new_process()
    assert compiles() == 1
    (entry,) = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry)] == [0o700, 0o600]


def test_source_architecture_and_headers_are_all_in_the_key(tmp_path, monkeypatch):
    header = tmp_path / "kernels" / "common" / "value.cuh"
    header.parent.mkdir(parents=True)
    monkeypatch.setattr(compiler, "KERNELS", tmp_path / "kernels")
    source = '#include "common/value.cuh"\n' + SOURCE.replace("1", "kValue")
    header.write_text("constexpr int kValue = 2;")
    kernels = [as_in_a_new_process(), as_in_a_new_process(arch="sm_80")]
    kernels.append(as_in_a_new_process(source))
    header.write_text("constexpr int kValue = 3;")
    kernels.append(as_in_a_new_process(source))
    assert len({kernel.digest for kernel in kernels}) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-10], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_corrupt_entry_is_rebuilt(cache, compiles, damage):
    first = as_in_a_new_process()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert as_in_a_new_process().cubin == first.cubin
    as_in_a_new_process()
    assert compiles() == 2


def test_another_kernels_entry_is_not_served(cache):
    first = as_in_a_new_process()
    (entry,) = cache.iterdir()
    as_in_a_new_process(arch="sm_80")
    (other,) = set(cache.iterdir()) - {entry}
    shutil.copy(other, entry)
    assert as_in_a_new_process().cubin == first.cubin


def test_unwritable_folder_only_costs_time(cache, compiles):
    cache.write_text("a file is in the way")
    assert as_in_a_new_process().cubin == as_in_a_new_process().cubin
    assert compiles() == 2


def test_threads_share_one_compile(compiles):
    with ThreadPoolExecutor(8) as pool:
        kernels = set(pool.map(lambda _: compile_kernel(SOURCE, "fill", "sm_90a"), range(8)))
    assert len(kernels) == compiles() == 1


# It imports the compiler alone, which spares each process the import of JAX.
FILLER = """
import os, resource, signal, sys

folder, role, *sources = sys.argv[1:]
sys.path.append(folder)
import compiler

compiler._toolchain()
os.umask(0)
if role == "victim":
    # The system kills the process partway through the first entry that it writes.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
print("ready", flush=True)
sys.stdin.readline()
for source in sources:
    print(compiler.compile_kernel(source, "fill", "sm_90a").digest)
"""


def test_eight_processes_fill_one_cache_and_one_is_killed(cache, compiles, monkeypatch):
    *shared, unfinished = (SOURCE.replace("1", str(number)) for number in range(4))

    def start(role, *sources):
        command = [sys.executable, "-c", FILLER, Path(compiler.__file__).parent, role, *sources]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    processes = [start("victim", *shared, unfinished), *(start("", *shared) for _ in range(7))]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    _, *reports = (process.communicate(timeout=60)[0].split() for process in processes)
    assert [process.returncode for process in processes] == [-signal.SIGXFSZ] + [0] * 7
    assert [path.stat().st_size for path in cache.glob("*/*")] == [500]
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))

    cached = [as_in_a_new_process(source).digest for source in (*shared, unfinished)]
    assert compiles() == 1
    monkeypatch.setenv("JAX_FLASH_CACHE_DIR", str(cache.with_name("untouched")))
    assert cached == [as_in_a_new_process(source).digest for source in (*shared, unfinished)]
    assert reports == [cached[:-1]] * 7


def test_another_users_entry_is_not_served(compiles, monkeypatch):
    as_in_a_new_process()
    someone_else = compiler.os.geteuid() + 1
    monkeypatch.setattr(compiler.os, "geteuid", lambda: someone_else)
    as_in_a_new_process()
    assert compiles() == 2
