"""JAX, the IR's evaluation and the generated C++, compiled for the host, agree on any function."""

import ctypes
import itertools
import random
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_flash.cuda.compiler import KERNELS, compile_kernel
from jax_flash.cuda.translate import register_type, translate, why_untranslatable
from jax_flash.ir.build import rewrite
from jax_flash.ir.captures import Captures, Grid
from jax_flash.ir.evaluate import OPERATIONS, evaluate
from jax_flash.ir.expr import COLUMN, ROW, literal, node, read, walk
from jax_flash.ir.trace import trace

SCALAR_HEADER = KERNELS / "common/scalar.cuh"
REGISTERS = {"bool": bool, "int": "i4", "unsigned": "u4", "float": "f4", "double": "f8"}
REGISTERS |= {"long long": "i8", "unsigned long long": "u8"}
POINT = """
template <class... T>
struct At {
  void** operands;
  int point;
  template <int I>
  auto read() const {
    return static_cast<std::tuple_element_t<I, std::tuple<T...>>*>(operands[I])[point];
  }
};
"""


def in_registers(array):
    return np.ascontiguousarray(array.astype(REGISTERS[register_type(array.dtype)]))


def expression(function, arrays):
    reads = [read(position, array.dtype) for position, array in enumerate(arrays)]
    (draft,) = trace(function, reads, Captures(), Grid((), (), ()))
    return rewrite(draft, lambda expr: expr.args[0] if expr.op == "custom" else expr)


def run_on_host(exprs, inputs, folder):
    source = f"#include <math.h>\n#include <string.h>\n#include <tuple>\n{POINT}"
    for number, (expr, arrays) in enumerate(zip(exprs, inputs, strict=True)):
        at = f"At<{', '.join(register_type(array.dtype) for array in arrays)}>"
        source += translate(f"function{number}", expr)
        source += f"""
            extern "C" void run{number}(void** operands, {register_type(expr.dtype)}* out, int n) {{
              for (int i = 0; i < n; ++i) out[i] = function{number}({at}{{operands, i}});
            }}
        """
    (folder / "test.cc").write_text(source)
    # Undefined behaviour, which NVRTC would be free to exploit, stops the process.
    checks = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    headers = ["-include", "math.h", "-include", "string.h", "-include", SCALAR_HEADER]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *checks, *headers, "test.cc"]
    subprocess.run([*command, "-o", "test.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "test.so"))
    for number, (expr, arrays) in enumerate(zip(exprs, inputs, strict=True)):
        operands = [in_registers(array) for array in arrays]
        out = in_registers(np.zeros(len(arrays[0]), expr.dtype))
        pointers = (ctypes.c_void_p * len(operands))(*(x.ctypes.data for x in operands))
        library[f"run{number}"](pointers, ctypes.c_void_p(out.ctypes.data), len(out))
        yield out


def check(cases, folder):
    """`cases` maps a name to a scalar function and the vectors to apply it to."""
    functions, inputs = zip(*cases.values(), strict=True)
    exprs = list(map(expression, functions, inputs))
    assert why_untranslatable(*exprs) is None

    def both_ways(inputs):
        return [
            (jax.vmap(function)(*arrays), evaluate([expr], lambda x, a=arrays: a[x.detail])[0])
            for function, expr, arrays in zip(functions, exprs, inputs, strict=True)
        ]

    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(both_ways).lower(inputs)
        results = lowered.compile({"xla_allow_excess_precision": False})(inputs)
    hosted = run_on_host(exprs, inputs, folder)
    for name, (expected, evaluated), host in zip(cases, results, hosted, strict=True):
        for actual in (in_registers(np.asarray(evaluated)), host):
            wanted = in_registers(np.asarray(expected))
            if wanted.dtype.kind != "f" or "exact" in name:
                np.testing.assert_array_equal(actual, wanted, name)
            else:
                tolerance = 2e-6 if expected.dtype.itemsize >= 4 else 2.0**-7
                np.testing.assert_allclose(actual, wanted, 2 * tolerance, tolerance, err_msg=name)
    return {part.op for part in walk(*exprs)}


def corners(dtype):
    if dtype is bool:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, info.min, info.min + 1, info.max]
        return np.array([x for x in values if info.min <= x <= info.max], dtype)
    sizes = np.array([0, 1e-4, 0.1, 0.24, 0.26, 0.5, 1, 1.5, 2.5, 3, 7.3, 20, 300, 3e9, np.inf])
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def at_corners(function, *dtypes):
    return function, [x.ravel() for x in np.meshgrid(*map(corners, dtypes))]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


ANY_UNARY = named(jnp, "abs negative sign square")
ANY_BINARY = named(lax, "add sub mul div rem max min eq ne lt le gt ge")
FLOAT_UNARY = named(
    lax,
    """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor is_finite
    lgamma log log1p logistic round rsqrt sin sinh sqrt stop_gradient tan tanh""",
) | {"round to even": jnp.round, "cube of inverse": lambda x: x**-3, "third": lambda x: x / 3}
FLOAT_BINARY = named(lax, "atan2 pow")
INTEGER_UNARY = named(lax, "bitwise_not clz population_count")
INTEGER_BINARY = named(
    lax, "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical"
) | named(jnp, "floor_divide mod")


def operation_cases(dtype, unary, binary):
    cases = {f"{name} {dtype}": at_corners(f, dtype) for name, f in unary.items()}
    return cases | {f"{name} {dtype}": at_corners(f, dtype, dtype) for name, f in binary.items()}


def corner_cases():
    cases = operation_cases(np.float32, ANY_UNARY | FLOAT_UNARY, ANY_BINARY | FLOAT_BINARY)
    cases |= operation_cases(jnp.bfloat16, ANY_UNARY, named(lax, "add mul max"))
    cases |= operation_cases(bool, named(jnp, "logical_not"), named(jnp, "logical_or maximum less"))
    for dtype in (np.int32, np.uint32, np.int8, np.uint16):
        cases |= operation_cases(dtype, ANY_UNARY | INTEGER_UNARY, ANY_BINARY | INTEGER_BINARY)
    cases["clamp"] = at_corners(lax.clamp, *[np.float32] * 3)
    cases["select"] = at_corners(lambda i, x: lax.select_n(i % 3, x, -x, x * x), np.int32, "f4")
    cases["bits"] = at_corners(lambda x: lax.bitcast_convert_type(x, np.int32), np.float32)
    cases["literals"] = at_corners(lambda x: jnp.where(x > 0, -np.inf, x * -1e-30), np.float32)
    cases["least integer"] = at_corners(lambda i: i ^ -(2**31), np.int32)
    cases["truncation"] = at_corners(lambda x: x.astype(np.float16).astype(np.int32), np.float32)
    return cases


def test_every_operation_at_its_corners(tmp_path):
    assert check(corner_cases(), tmp_path) >= OPERATIONS


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_operation_compiles_for_the_gpu(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    exprs = [expression(*case) for case in corner_cases().values()]
    source = f"""
        #include "common/scalar.cuh"
        {"".join(translate(f"function{number}", expr) for number, expr in enumerate(exprs))}
        struct At {{
          const float* values;
          template <int I> float read() const {{ return values[I]; }}
        }};
        extern "C" __global__ void everything(At at, float* out) {{
          {"".join(f"out[{number}] = function{number}(at);" for number in range(len(exprs)))}
        }}
    """
    assert compile_kernel(source, "everything", arch).cubin.startswith(b"\x7fELF")


def test_conversions(tmp_path):
    dtypes = [bool, np.int8, np.uint8, np.int32, np.uint32, np.float16, jnp.bfloat16, np.float32]
    cases = {
        f"exact {source} to {target}": at_corners(lambda x, to=target: x.astype(to), source)
        for source, target in itertools.permutations(dtypes, 2)
    }
    spread = np.float32(np.outer(np.arange(-4200, 4200, 7) / 4096, 2.0 ** np.arange(-28, 18, 3)))
    for target in (np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2):
        cases[f"exact rounding to {target}"] = (lambda x, to=target: x.astype(to), [spread.ravel()])
    check(cases, tmp_path)


def test_64_bits(tmp_path):
    with jax.enable_x64(True):
        cases = operation_cases(np.float64, named(lax, "exp rsqrt logistic sign"), ANY_BINARY)
        for dtype in (np.int64, np.uint64):
            cases |= operation_cases(dtype, ANY_UNARY | INTEGER_UNARY, ANY_BINARY | INTEGER_BINARY)
            cases[f"to {dtype}"] = at_corners(lambda x, to=dtype: (x * 1e10).astype(to), "f8")
        cases["large literal"] = at_corners(lambda i: i - 2**40, np.int64)
        check(cases, tmp_path)


# (the result's kind, the arguments' kinds, the function). Floats stay moderate, and only exact
# values are compared or truncated, so that rounding errors cannot grow.
STEPS = [
    *(("i", "ii", f) for f in named(lax, "add sub mul max min").values()),
    *(("i", "ii", f) for name, f in INTEGER_BINARY.items() if name.startswith(("bit", "shift"))),
    # XLA 0.10 crashes on a divisor that folds to zero. The corner cases divide by zero.
    *(
        ("i", "ii", lambda i, j, f=f: f(i, j | 1))
        for f in (lax.div, lax.rem, jnp.floor_divide, jnp.mod)
    ),
    *(("i", "i", f) for f in (ANY_UNARY | INTEGER_UNARY).values()),
    *(("b", "ii", f) for f in named(lax, "eq ne lt le gt ge").values()),
    *(("b", "bb", f) for f in named(jnp, "logical_and logical_or logical_xor").values()),
    *(("f", "f", f) for f in named(jnp, "abs negative sin cos tanh arctan").values()),
    *(("f", "f", f) for f in named(jax.nn, "relu relu6 sigmoid softplus gelu silu elu").values()),
    *(("f", "ff", f) for f in named(jnp, "add subtract maximum minimum hypot logaddexp").values()),
    ("f", "ff", lambda x, y: jnp.tanh(x) * y),
    ("f", "ff", lambda x, y: x / (1 + y**2)),
    ("f", "f", lambda x: jnp.exp(-jnp.abs(x)) + jnp.log(1 + x * x) - lax.rsqrt(2 + x * x)),
    ("f", "i", lambda i: (i % 17 - 8) / 4),
    ("f", "fff", jnp.clip),
    ("f", "bff", jnp.where),
    ("i", "bii", jnp.where),
    ("i", "i", lambda i: i // 5 + i % -3),
    ("i", "i", lambda i: jnp.sqrt((i & 1023).astype(np.float32)).astype(np.int32)),
    ("i", "ib", lambda i, b: i.astype(np.int8).astype(np.int32) + b),
]


def random_function(seed):
    def function(*arguments):
        draw = random.Random(seed)
        values = {"f": list(arguments[:2]), "i": list(arguments[2:4]), "b": list(arguments[4:])}
        for kind, wanted, step in draw.choices(STEPS, k=16):
            values[kind].append(step(*(draw.choice(values[k][-3:]) for k in wanted)))
        mixed = values["i"][-1] ^ values["i"][-2]
        return jnp.where(values["b"][-1], values["f"][-1], values["f"][-2]) + mixed % 1009 / 64

    return function


@pytest.mark.promotes
def test_random_functions(tmp_path):
    draw = np.random.default_rng(0)
    integers = [draw.integers(-limit, limit, 300, np.int32) for limit in (40, 2**31)]
    arrays = [*draw.standard_normal((2, 300), np.float32), *integers, draw.random(300) < 0.5]
    check({f"seed {seed}": (random_function(seed), arrays) for seed in range(60)}, tmp_path)


def test_a_float_distance_takes_no_conversion():
    distance = node("convert_element_type", np.float32, node("sub", np.int32, COLUMN, ROW))
    assert "= at.distance_f32;" in translate("f", distance)


def test_a_root_that_decides_a_comparison_is_not_approximated():
    root = node("sqrt", np.float32, read(0, np.float32))
    assert "fast_sqrt" in translate("f", root)
    assert "fast_sqrt" not in translate("f", node("le", bool, root, literal(5, np.float32)))


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.int4, jnp.float8_e4m3fnuz])
def test_exotic_dtypes_are_refused_by_name(dtype):
    assert np.dtype(dtype).name in why_untranslatable(node("convert_element_type", dtype, ROW))
