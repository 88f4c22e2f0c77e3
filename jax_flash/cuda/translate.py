"""Turns an expression into a C++ function over the helpers in `common/scalar.cuh`.

The function takes one point of the grid, `at`, which has these members:

    input                                 float
    row, column                           int
    row_f32, column_f32, distance_f32     float: row, column and column - row, converted
    read<I>(), lookup<I>(index)           operand I's element, in its `register_type`
"""

from __future__ import annotations

import numpy as np
from jax.typing import DTypeLike

from jax_flash.ir.expr import COLUMN, ROW, Expr, is_float, literal_value, node, walk

_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float8_e4m3fn": "float",
    "float8_e5m2": "float",
    "float16": "float",
    "bfloat16": "float",
    "float32": "float",
    "float64": "double",
}

# The kernels get these by a float addition; the conversion instruction is eight times slower.
_CONVERTED_INDICES = {
    node("convert_element_type", np.float32, index): f"at.{name}_f32"
    for index, name in [
        (ROW, "row"),
        (COLUMN, "column"),
        (node("sub", np.int32, COLUMN, ROW), "distance"),
    ]
}

_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_FLOAT_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_HELPERS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "neg": "negate",
    "abs": "magnitude",
    "sign": "sign",
    "max": "maximum",
    "min": "minimum",
    "not": "invert",
    "shift_left": "shift_left",
    "shift_right_logical": "shift_right_logical",
    "shift_right_arithmetic": "shift_right_arithmetic",
    "population_count": "count_ones",
    "clz": "count_leading_zeros",
    "is_finite": "is_finite",
}
_MATH_NAMES = {"abs": "fabs", "rem": "fmod"}
_APPROXIMATED = {"div", "exp", "exp2", "log", "logistic", "rsqrt", "sqrt", "tanh"}
_KEEPS_PRECISION = {"abs", "max", "min", "neg", "select_n", "sign", "stop_gradient"}


def register_type(dtype: DTypeLike) -> str:
    """The C++ type in which a value of this dtype enters and leaves a translated function."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return "int" if dtype.kind == "i" else "unsigned"
    return _TYPES[dtype.name]


def why_untranslatable(*exprs: Expr) -> str | None:
    for expr in walk(*exprs):
        if expr.dtype.name not in _TYPES:
            return f"a mod computes in {expr.dtype.name}"
        if expr.op == "bitcast_convert_type" and any(map(_is_narrow_float, (expr, *expr.args))):
            return f"a mod reinterprets {expr.args[0].dtype.name} as {expr.dtype.name}"
    return None


def translate(name: str, expr: Expr) -> str:
    precise = _feeding_steps(expr)
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for part in walk(expr):
        if part.op == "literal":
            names[part] = _literal(part)
            continue
        code = _code(part, [names[arg] for arg in part.args], part in precise)
        if _is_narrow_float(part) and part.op not in {"read", "lookup", *_KEEPS_PRECISION}:
            code = f"op::round_to_{part.dtype.name}({code})"
        names[part] = f"v{len(lines)}"
        lines.append(f"  [[maybe_unused]] const {_TYPES[part.dtype.name]} {names[part]} = {code};")
    return "\n".join(
        [
            "template <class At>",
            f"static inline {register_type(expr.dtype)} {name}([[maybe_unused]] const At& at) {{",
            "  namespace op = ::jax_flash::scalar;",
            *lines,
            f"  return {names[expr]};",
            "}\n",
        ]
    )


def _is_narrow_float(expr: Expr) -> bool:
    return is_float(expr) and expr.dtype.itemsize < 4


def _feeding_steps(root: Expr) -> set[Expr]:
    """Nodes whose last bit can flip a comparison or a rounding, as in `sqrt(25.0) <= 5`.

    What depends on the input is left out, since the input's own last bits are arbitrary.
    """
    noisy: set[Expr] = set()
    steps: list[Expr] = []
    for expr in walk(root):
        if expr.op == "input" or noisy.intersection(expr.args):
            noisy.add(expr)
        elif not is_float(expr) or expr.op in ("floor", "ceil", "round", "rem", "sign"):
            steps.append(expr)
    return set(walk(*steps))


def _literal(expr: Expr) -> str:
    value, ctype = literal_value(expr), _TYPES[expr.dtype.name]
    if expr.dtype == np.bool_:
        return "true" if value else "false"
    if not is_float(expr):
        small = abs(int(value.item())) < 2**31
        return f"static_cast<{ctype}>({value if small else f'{value.item() % 2**64}ull'})"
    number = float(value.item())
    if np.isfinite(number):
        return f"({number!r}{'f' if ctype == 'float' else ''})"
    bits = np.float32(number).view(np.uint32)
    return f"static_cast<{ctype}>(op::reinterpret<float>({bits:#x}u))"


def _code(expr: Expr, args: list[str], precise: bool) -> str:
    op, ctype, listed = expr.op, _TYPES[expr.dtype.name], ", ".join(args)
    if expr in _CONVERTED_INDICES:
        return _CONVERTED_INDICES[expr]
    if op in ("input", "row", "column"):
        return f"at.{op}"
    if op in ("read", "lookup"):
        return f"at.template {op}<{expr.detail:d}>({listed})"
    if op == "stop_gradient":
        return args[0]
    if op == "convert_element_type":
        truncates = is_float(expr.args[0]) and expr.dtype.kind in "iu"
        return f"{'op::saturate' if truncates else 'static_cast'}<{ctype}>({listed})"
    if op == "bitcast_convert_type":
        return f"op::reinterpret<{ctype}>({listed})"
    if op == "select_n":
        which, *cases = args
        if expr.args[0].dtype == np.bool_:
            return f"{which} ? {cases[-1]} : {cases[0]}"
        tests = (f"{which} <= {number} ? {case} : " for number, case in enumerate(cases[:-1]))
        return "".join(tests) + cases[-1]
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(args)
    if is_float(expr) and op not in ("max", "min", "sign"):
        return _float_code(expr, args, precise or ctype == "double")
    return f"op::{_HELPERS[op]}({listed})"


def _float_code(expr: Expr, args: list[str], precise: bool) -> str:
    op, listed = expr.op, ", ".join(args)
    suffix = "" if expr.dtype == np.float64 else "f"
    if op == "div" and expr.args[1].op == "literal" and expr.dtype == np.float32:
        # XLA does the same.
        return f"{args[0]} * (1.0f / {args[1]})"
    if op in _APPROXIMATED and not precise:
        return f"op::{'coarse' if expr.detail == 'coarse' else 'fast'}_{op}({listed})"
    if op in _FLOAT_INFIX:
        return f" {_FLOAT_INFIX[op]} ".join(args)
    if op == "neg":
        return f"-{listed}"
    if op == "logistic":
        return f"1 / (1 + ::exp{suffix}(-{listed}))"
    if op == "rsqrt":
        return f"1 / ::sqrt{suffix}({listed})"
    if op == "round":
        return f"::{'rint' if expr.detail else 'round'}{suffix}({listed})"
    return f"::{_MATH_NAMES.get(op, op)}{suffix}({listed})"
