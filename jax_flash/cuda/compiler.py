"""Compiles CUDA C++ to cubins with NVRTC, through a memory cache and a disk cache."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import platformdirs

logger = logging.getLogger("jax_flash")

KERNELS = Path(__file__).parent / "kernels"
_FLAGS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v")
_INSTALL_HINT = "Install jax_flash with its cuda13 or cuda12 extra."


class CompileError(RuntimeError):
    """NVRTC is missing, or rejected a kernel."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    cubin: bytes = dataclasses.field(repr=False)
    # Identifies the function and its code.
    digest: str
    # What ptxas reports: registers, spills, serialised wgmma.
    log: str


_compiled: dict[tuple[str, str, str], Kernel] = {}
_locks: dict[tuple[str, str, str], threading.Lock] = {}


def compile_kernel(source: str, name: str, arch: str) -> Kernel:
    """Compiles the `extern "C"` kernel `name`. Different kernels compile in parallel threads."""
    request = source, name, arch
    with _locks.setdefault(request, threading.Lock()):
        if request not in _compiled:
            entry = cache_folder() / f"{name}-{_cache_key(source, arch)}"
            cubin, log = _read_entry(entry) or _build_entry(entry, source, name, arch)
            digest = hashlib.sha256(name.encode() + cubin).hexdigest()
            _compiled[request] = Kernel(name, cubin, digest, log)
        return _compiled[request]


def cache_folder() -> Path:
    setting = os.environ.get("JAX_FLASH_CACHE_DIR")
    return Path(setting).expanduser() if setting else platformdirs.user_cache_path("jax_flash")


@dataclasses.dataclass(frozen=True)
class _Toolchain:
    nvrtc: Any
    version: tuple[int, int]
    cccl: Path
    runtime: Path


@functools.cache
def _toolchain() -> _Toolchain:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"NVRTC is not available ({error}). {_INSTALL_HINT}") from error
    cccl = pathfinder.find_nvidia_header_directory("cccl")
    runtime = pathfinder.find_nvidia_header_directory("cudart")
    if cccl is None or runtime is None:
        raise CompileError(
            f"The {'CCCL' if cccl is None else 'CUDA runtime'} headers were not found. "
            f"{_INSTALL_HINT} Or set CUDA_HOME to a CUDA toolkit."
        )
    return _Toolchain(nvrtc, (major, minor), Path(cccl), Path(runtime))


def _cache_key(source: str, arch: str) -> str:
    tools = _toolchain()
    headers = [
        (path.relative_to(KERNELS).as_posix(), path.read_bytes())
        for path in sorted(KERNELS.rglob("*"))
        if path.is_file()
    ]
    cccl_version = (tools.cccl / "cuda/std/__cccl/version.h").read_bytes()
    everything = source, arch, _FLAGS, tools.version, cccl_version, headers
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def _run_nvrtc(source: str, name: str, arch: str) -> tuple[bytes, str]:
    tools = _toolchain()
    nvrtc = tools.nvrtc
    flags = [*_FLAGS, f"--gpu-architecture={arch}"]
    flags += [f"--include-path={folder}" for folder in (KERNELS, tools.cccl, tools.runtime)]
    if tools.version >= (12, 9):
        flags.append("--no-cache")  # A hit in NVRTC's own cache would lose the log.

    def checked(status: Any, value: Any = None) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed on {name}: {status.name}")
        return value

    def fetch(get_size: Any, get_bytes: Any) -> bytes:
        buffer = bytearray(checked(*get_size(program)))
        checked(*get_bytes(program, buffer))
        return bytes(buffer)

    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        raw_log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.replace(b"\0", b"").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile {name} for {arch}: {status.name}\n{log}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


# An entry is a checksum of the rest, the log, a zero byte and the cubin.
def _checksum(entry: Path, payload: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + payload).digest()


def _read_entry(entry: Path) -> tuple[bytes, str] | None:
    try:
        with entry.open("rb") as file:
            # A cubin is code, so another user's is never run.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, payload = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(entry, payload):
        return None
    log, _, cubin = payload.partition(b"\0")
    return cubin, log.decode()


def _build_entry(entry: Path, source: str, name: str, arch: str) -> tuple[bytes, str]:
    start = time.perf_counter()
    cubin, log = _run_nvrtc(source, name, arch)
    logger.info("Compiled %s for %s in %.1f s", name, arch, time.perf_counter() - start)
    payload = log.encode() + b"\0" + cubin
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".draft-") as folder:
            draft = Path(folder, entry.name)
            draft.touch(mode=0o600)
            draft.write_bytes(_checksum(entry, payload) + payload)
            draft.replace(entry)
    except OSError as error:
        logger.info("Could not cache %s: %s", name, error)
    return cubin, log
