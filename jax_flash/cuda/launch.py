"""Launches a kernel `extern "C" __global__ void NAME(const __grid_constant__ Params p)` from JAX.

`Params` is described as a dict in declaration order, and laid out by C's rules. Its values are:

    NumPy scalar    by value
    array           a pointer to an operand
    Result          a pointer to a result
    None            a null pointer
    TensorMap       a TMA descriptor: 128 bytes, aligned to 64
    dict, list      a nested struct, an array

The compiler checks the description against the C++ struct, field by field. At run time the handler
in csrc/launcher.cc writes the pointers and the descriptors into the struct's bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_flash.cuda.compiler import Kernel, compile_kernel
from jax_flash.cuda.device import target

FFI_TARGET = "jax_flash_launch"

# These mirror csrc/launcher.cc. Raise the version in both when an attribute's meaning changes.
_VERSION = 1
_POINTER, _TENSOR_MAP, _ZERO_FILL = range(3)
_MAX_RANK = 5
_MAX_PARAMS_BYTES = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """An array that the kernel writes. It starts as garbage, as zeros, or as `initial`."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    zeroed: bool = False
    initial: Array | None = None

    def __post_init__(self) -> None:
        if self.zeroed and self.initial is not None:
            raise ValueError("A result cannot be both zeroed and given an initial value.")


@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap:
    """TMA moves boxes of a dense row-major view of `buffer`; what is out of bounds reads as zero.

    `shape` and `box` list the outermost axis first. `swizzle` is in bytes.
    """

    buffer: Array | Result | None
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    def __post_init__(self) -> None:
        if self.buffer is None:
            return
        # The driver checks most of this too, but only on a GPU, and says no more than "invalid".
        shape, box, itemsize = self.shape, self.box, np.dtype(self.buffer.dtype).itemsize

        def require(holds: bool, what: str) -> None:
            if not holds:
                raise ValueError(
                    f"A tensor map needs {what}; got shape {shape}, box {box}, "
                    f"swizzle {self.swizzle} and elements of {itemsize} bytes."
                )

        require(1 <= len(shape) == len(box) <= _MAX_RANK, "1 to 5 axes in both shape and box")
        require(itemsize in (1, 2, 4), "elements of 1, 2 or 4 bytes")
        require(all(1 <= size <= 2**32 for size in shape), "axes of 1 to 2^32 elements")
        require(math.prod(shape) <= math.prod(self.buffer.shape), "a shape within its buffer")
        require(len(shape) == 1 or shape[-1] * itemsize % 16 == 0, "rows in units of 16 bytes")
        require(all(1 <= size <= 256 for size in box), "box sides of 1 to 256 elements")
        require(box[-1] * itemsize % 16 == 0, "box rows in units of 16 bytes")
        require(self.swizzle in (0, 32, 64, 128), "a swizzle of 0, 32, 64 or 128 bytes")
        require(not 0 < self.swizzle < box[-1] * itemsize, "box rows no wider than the swizzle")


def launch(
    source: str,
    name: str,
    params: Mapping[str, Any],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
) -> dict[Result, Array]:
    """Runs the kernel on a one-dimensional grid, and returns the array of each `Result`."""
    if not 1 <= blocks < 2**31:
        raise ValueError(f"{name} needs {blocks} blocks, but a grid has 1 to 2^31 - 1.")
    layout = _lay_out(params)
    kernel = _compile(source, name, layout)
    register_handler()

    used = [_buffer_of(field.value) for field in layout.fields]
    buffers = {id(buffer): buffer for buffer in used if buffer is not None}.values()
    results = [buffer for buffer in buffers if isinstance(buffer, Result)]
    operands = [buffer for buffer in buffers if not isinstance(buffer, Result)]
    index = {id(operand): i for i, operand in enumerate(operands)}
    aliases = {}
    for i, result in enumerate(results):
        if result.initial is not None:
            aliases[len(operands)] = i
            operands.append(result.initial)
    index |= {id(result): len(operands) + i for i, result in enumerate(results)}

    image = bytearray(layout.size)
    steps = [_step(_ZERO_FILL, index[id(result)]) for result in results if result.zeroed]
    for (_, offset, size, value), buffer in zip(layout.fields, used, strict=True):
        if isinstance(value, np.generic):
            image[offset : offset + size] = value.tobytes()
        elif buffer is value is not None:
            steps.append(_step(_POINTER, index[id(buffer)], offset))
        elif buffer is not None:
            steps.append(
                _step(_TENSOR_MAP, index[id(buffer)], offset, value.swizzle, value.shape, value.box)
            )

    call = jax.ffi.ffi_call(
        FFI_TARGET, _result_types(results, operands), input_output_aliases=aliases
    )
    arrays = call(
        *operands,
        version=np.int64(_VERSION),
        name=name,
        cubin=kernel.cubin,
        digest=kernel.digest,
        params=bytes(image),
        steps=b"".join(steps),
        blocks=np.uint32(blocks),
        threads=np.uint32(threads),
        shared_bytes=np.uint32(shared_bytes),
    )
    return dict(zip(results, arrays, strict=True))


class _Field(NamedTuple):
    path: str  # as C++ spells it after the struct's name, such as ".operands[1].stride"
    offset: int
    size: int
    value: Any


class _Layout(NamedTuple):
    size: int
    alignment: int
    fields: list[_Field]


def _lay_out(value: Any, path: str = "") -> _Layout:
    if isinstance(value, Mapping):
        # An empty struct takes one byte in C++.
        members = [_lay_out(member, f"{path}.{key}") for key, member in value.items()]
        return _concatenate(members) if members else _Layout(1, 1, [])
    if isinstance(value, list | tuple):
        return _concatenate([_lay_out(item, f"{path}[{i}]") for i, item in enumerate(value)])
    if isinstance(value, TensorMap):
        size, alignment = 128, 64
    elif isinstance(value, np.generic):
        size = alignment = value.itemsize
    elif value is None or hasattr(value, "dtype"):
        size = alignment = 8
    else:
        raise TypeError(f"Params{path} has no C type: give {value!r} as a NumPy scalar.")
    return _Layout(size, alignment, [_Field(path, 0, size, value)])


def _concatenate(members: Sequence[_Layout]) -> _Layout:
    end, fields = 0, []
    for member in members:
        start = end + -end % member.alignment
        fields += [field._replace(offset=start + field.offset) for field in member.fields]
        end = start + member.size
    alignment = max((member.alignment for member in members), default=1)
    return _Layout(end + -end % alignment, alignment, fields)


def _compile(source: str, name: str, layout: _Layout) -> Kernel:
    if layout.size > _MAX_PARAMS_BYTES:
        raise ValueError(
            f"{name} has {layout.size} bytes of parameters; the limit is {_MAX_PARAMS_BYTES}."
        )
    lines = [source, f'static_assert(sizeof(Params) == {layout.size}, "Params has another size");']
    for path, offset, size, _ in layout.fields:
        # NVRTC has no constant `offsetof`, but its front end has this intrinsic.
        field = f"((Params*)0)->{path[1:]}"
        lines.append(
            f"static_assert(__INTADDR__(&{field}) == {offset} && sizeof({field}) == {size}, "
            f'"Params{path} is described as {size} bytes at offset {offset}");'
        )
    return compile_kernel("\n".join(lines), name, target().arch)


def _buffer_of(value: Any) -> Any:
    if isinstance(value, TensorMap):
        return value.buffer
    return None if isinstance(value, np.generic) else value


def _step(
    kind: int,
    buffer: int,
    offset: int = 0,
    swizzle: int = 0,
    shape: Sequence[int] = (),
    box: Sequence[int] = (),
) -> bytes:
    """The handler's `Step`, which lists the innermost axis first, as the driver does."""
    unused = [0] * (_MAX_RANK - len(shape))
    header = kind, buffer, offset, swizzle, len(shape)
    return struct.pack("15Q", *header, *reversed(shape), *unused, *reversed(box), *unused)


def _result_types(results: Sequence[Result], operands: Sequence[Array]) -> list[Any]:
    """Inside `shard_map`, a result varies over every mesh axis that an operand varies over."""
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in operands))
    axes = jax.sharding.ManualAxisType(varying=varying)
    mesh = jax.sharding.get_abstract_mesh()
    sharding = jax.NamedSharding(mesh, jax.P()) if varying else None
    return [
        jax.ShapeDtypeStruct(r.shape, r.dtype, sharding=sharding, manual_axis_type=axes)
        for r in results
    ]


@functools.cache
def register_handler() -> None:
    # Not done at import: if XLA refuses a handler registered before it starts, JAX cannot start.
    try:
        launcher = importlib.import_module("jax_flash._launcher")
    except ImportError as error:
        raise RuntimeError(
            f"jax_flash's kernel launcher cannot be loaded ({error}). It is built when jax_flash "
            "is installed on Linux; to import from a checkout, use `pip install --editable .`."
        ) from error
    jax.ffi.register_ffi_target(FFI_TARGET, launcher.handler(), platform="CUDA")
