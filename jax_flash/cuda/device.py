"""The GPU that kernels are compiled for."""

from __future__ import annotations

import dataclasses
import os

import jax


@dataclasses.dataclass(frozen=True)
class Target:
    arch: str  # as NVRTC names it, such as "sm_90a"
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    # Keeps the kernels to the instructions of sm80, as on the oldest GPUs that they run on.
    forces_sm80: bool = False

    @property
    def capability(self) -> int:
        """Whose instructions the kernels may use, such as 89 for sm_89."""
        return 80 if self.forces_sm80 else int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90 and self.shared_bytes == _KNOWN["9.0"].shared_bytes


# By compute capability. The multiprocessor counts are those of each one's flagship.
_KNOWN = {
    "8.0": Target("sm_80", 108, 163 * 1024),
    "8.6": Target("sm_86", 84, 99 * 1024),
    "8.7": Target("sm_87", 16, 163 * 1024),
    "8.9": Target("sm_89", 142, 99 * 1024),
    "9.0": Target("sm_90a", 132, 227 * 1024),
    "10.0": Target("sm_100", 148, 227 * 1024),
    "10.3": Target("sm_103", 148, 227 * 1024),
    "12.0": Target("sm_120", 188, 99 * 1024),
    "12.1": Target("sm_121", 48, 99 * 1024),
}
_SHARED_BYTES_OF_ANY_GPU = 48 * 1024


def target() -> Target:
    """The GPU that JAX_FLASH_ARCH names, or else the local one, within the settings' limits."""
    arch = os.environ.get("JAX_FLASH_ARCH")
    gpu = _named(arch) if arch else _local()
    family = os.environ.get("JAX_FLASH_KERNELS", "")
    if family not in ("", "sm80"):
        raise ValueError(f'JAX_FLASH_KERNELS must be "sm80" or unset, not {family!r}.')
    limit = os.environ.get("JAX_FLASH_SHARED_KB", "")
    if limit and not limit.isdecimal():
        raise ValueError(f"JAX_FLASH_SHARED_KB must be a whole number or unset, not {limit!r}.")
    return dataclasses.replace(
        gpu,
        shared_bytes=min(gpu.shared_bytes, int(limit) * 1024) if limit else gpu.shared_bytes,
        forces_sm80=bool(family) and gpu.capability >= 80,
    )


def _local() -> Target:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "JAX finds no NVIDIA GPU to compile for. To lower or export for CUDA without one, "
            "name the architecture, as in JAX_FLASH_ARCH=sm_90a."
        ) from error
    capability = str(device.compute_capability)
    unknown = Target("sm_" + capability.replace(".", ""), 0, _SHARED_BYTES_OF_ANY_GPU)
    known = _KNOWN.get(capability, unknown)
    return dataclasses.replace(known, multiprocessors=int(device.core_count))


def _named(arch: str) -> Target:
    for known in _KNOWN.values():
        if arch in (known.arch, known.arch.removesuffix("a")):
            return known
    choices = ", ".join(known.arch for known in _KNOWN.values())
    raise ValueError(f"JAX_FLASH_ARCH must be one of {choices}, not {arch!r}.")
