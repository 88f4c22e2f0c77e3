"""Writes out the `wgmma` instruction, which names each of its registers, for the widths in use."""

from __future__ import annotations

import numpy as np

# The high word of a descriptor: the bytes between groups of eight rows, and the swizzle.
_SWIZZLED_TILE = 1024 // 16 | 1 << 30
_ADDENDS = 128 // 16


def overloads(dtype: np.dtype, width: int) -> str:
    """The forms that the kernels in sm90/ call, for a result of 64 x `width`."""
    count = width // 2
    results = ", ".join(f"%{i}" for i in range(count))

    def function(
        head: str,
        access: str,
        left: str,
        tail: str,
        inputs: list[str],
        element: str = "f16" if dtype == np.float16 else "bf16",
        layout: int = _SWIZZLED_TILE,
    ) -> str:
        instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"
        outputs = ", ".join(f'"{access}f"(d[{i}])' for i in range(count))
        return (
            f"{head} {{\n"
            f'  asm volatile("{{ .reg .b64 a, b; .reg .pred adds; "\n'
            f'    "mov.b64 b, {{%{count}, {layout}}}; setp.ne.u32 adds, %{count + 1}, 0; "\n'
            f'    "mov.b64 a, {{%{count + 2}, {layout}}}; "\n'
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
    arguments = f"float (&d)[{count}], const unsigned* a, unsigned b"
    left = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
    registers = [f'"r"(a[{i}])' for i in range(4)]
    from_registers = function(
        f"inline void wgmma({arguments}, unsigned adds)", "+", left, "1", ['"r"(adds)', *registers]
    )
    head = f"inline void wgmma_addends({arguments})"
    addends = function(head, "+", left, "0", ['"r"(1)', *registers], "bf16", _ADDENDS)
    return "".join([*from_shared, from_registers, addends])
