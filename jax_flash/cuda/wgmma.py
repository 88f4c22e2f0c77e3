"""Writes out the `wgmma` instruction, which names each of its registers, for the widths in use."""

from __future__ import annotations

import numpy as np

# The high word of every descriptor: 1024 bytes between groups of eight rows, 128-byte swizzle.
_LAYOUT = 1024 // 16 | 1 << 30


def overloads(dtype: np.dtype, width: int) -> str:
    """The forms that sm90/products.cuh calls, for a result of 64 x `width`."""
    count = width // 2
    element = "f16" if dtype == np.float16 else "bf16"
    results = ", ".join(f"%{i}" for i in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"

    def function(head: str, access: str, left: str, tail: str, inputs: list[str]) -> str:
        outputs = ", ".join(f'"{access}f"(d[{i}])' for i in range(count))
        return (
            f"{head} {{\n"
            f'  asm volatile("{{ .reg .b64 a, b; .reg .pred adds; "\n'
            f'    "mov.b64 b, {{%{count}, {_LAYOUT}}}; setp.ne.u32 adds, %{count + 1}, 0; "\n'
            f'    "mov.b64 a, {{%{count + 2}, {_LAYOUT}}}; "\n'
            f'    "{instruction} {{{results}}}, {left}, b, adds, 1, 1, {tail}; }}"\n'
            f'    : {outputs} : "r"(b), {", ".join(inputs)});\n}}\n'
        )

    from_shared = [
        function(
            "template <int kTransposed>\n"
            f"inline void {name}(float (&d)[{count}], unsigned a, unsigned b)",
            access,
            "a",
            f"%{count + 3}, %{count + 3}",
            [f'"r"({access == "+":d})', '"r"(a)', '"n"(kTransposed)'],
        )
        for name, access in [("wgmma", "+"), ("wgmma_overwrite", "=")]
    ]
    from_registers = function(
        f"inline void wgmma(float (&d)[{count}], const unsigned* a, unsigned b, unsigned adds)",
        "+",
        "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}",
        "1",
        ['"r"(adds)', *(f'"r"(a[{i}])' for i in range(4))],
    )
    return "".join([*from_shared, from_registers])
