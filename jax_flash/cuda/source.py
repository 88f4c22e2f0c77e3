"""Writes the few lines that specialise a kernel's header: formats, constants, traits and hooks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jax_flash.cuda import wgmma
from jax_flash.cuda.device import target
from jax_flash.cuda.tiling import Constant, Tiles
from jax_flash.cuda.translate import translate
from jax_flash.cuda.variant import Variant
from jax_flash.ir.expr import operands_used

FLOAT_FORMATS = {
    "float32": "Float32",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float8_e4m3fn": "Float8E4M3",
    "float8_e5m2": "Float8E5M2",
}
FORMATS = FLOAT_FORMATS | {
    "bool": "Native<unsigned char, bool>",
    "int8": "Native<signed char, int>",
    "uint8": "Native<unsigned char, unsigned>",
    "int16": "Native<short, int>",
    "uint16": "Native<unsigned short, unsigned>",
    "int32": "Native<int>",
    "uint32": "Native<unsigned>",
}


def kernel_source(
    header: str, name: str, variant: Variant, tiles: Tiles, constants: Mapping[str, Constant]
) -> str:
    layout = variant.layout
    constants = {**variant.constants(), **tiles.constants(), **constants}
    hooks = {**variant.score_hooks, "epilogue_value": variant.epilogue}
    return "\n".join(
        [
            f"#define JAX_FLASH_CAPABILITY {target().capability}",
            '#include "common/types.cuh"',
            "namespace jax_flash {",
            f"using Element = {_product_format(variant, layout.query.dtype)};",
            f"using Cached = {_product_format(variant, layout.key.dtype)};",
            f"using Output = {FORMATS[variant.problem.out_dtype.name]};",
            *(f"inline constexpr auto {key} = {_spell(x)};" for key, x in constants.items()),
            *_traits(variant, tiles),
            *(translate(hook, expr) for hook, expr in hooks.items()),
            *(wgmma.overloads(layout.query.dtype, x) for x in sorted(tiles.wgmma_widths())),
            "}",
            f'#include "{header}.cuh"',
            "using jax_flash::Params;",
            'extern "C" __global__ void __launch_bounds__(jax_flash::kThreads, 1)',
            f"{name}(const __grid_constant__ Params p) {{ jax_flash::run(p); }}",
        ]
    )


def _product_format(variant: Variant, dtype: np.dtype) -> str:
    is_tf32 = dtype == np.float32 and variant.problem.precision != jax.lax.Precision.HIGHEST
    return "TensorFloat32" if is_tf32 else FORMATS[dtype.name]


def _traits(variant: Variant, tiles: Tiles) -> Iterator[str]:
    always_read = operands_used(*variant.pair_hooks.values())
    # Staged tiles come first, so an operand's place in that list also numbers its tensor map.
    staged = {x.position: (offset, i) for i, (x, offset) in enumerate(tiles.staged().items())}
    for position, (operand, used) in enumerate(variant.operands()):
        kind = [
            used and operand.rows > 1,
            used and operand.columns > 1,
            position in variant.by_distance,
            used and operand.rows_are_outer and operand.columns % 2 == 0,
            position not in always_read,
            *staged.get(position, (-1, -1)),
        ]
        site = variant.by_distance.get(position)
        yield (
            f"template <> struct OperandTraits<{position}> {{ "
            f"using Format = {FORMATS[operand.array.dtype.name] if used else 'Float32'}; "
            f"static constexpr OperandKind kKind = {{{', '.join(map(_spell, kind))}}}; "
            f"{translate('index', *site.args) if site else ''}}};"
        )


def _spell(value: Constant) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
