"""Splitting a mod between XLA and the kernel keeps its meaning, and leaves the kernel little."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_flash
from jax_flash import mods
from jax_flash.arguments import Options, check_options
from jax_flash.describe import describe
from jax_flash.draft import make_draft
from jax_flash.ir.evaluate import evaluate, evaluate_function
from jax_flash.ir.expr import literal, walk

B, N, T, S, H = 2, 3, 5, 7, 4
GRID = (B, N, T, S)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def described(dtype=np.float32, queries=T, origins=None, **options):
    query, key = jnp.zeros((B, queries, N, H), dtype), jnp.zeros((B, S, N, H), dtype)
    checked = check_options(Options(**options), query, key)
    return describe(*make_draft(query, key, checked, origins=origins), query, key, key)


def leaves(operands, scores=None):
    def leaf(expr, *index):
        if expr.op == "input":
            return scores
        if expr.op in ("row", "column"):
            return lax.broadcasted_iota(np.int32, GRID, 2 + (expr.op == "column"))
        if expr.op == "read":
            return operands[expr.detail]
        where = jnp.broadcast_to(index[0], GRID)[..., None]
        return jnp.take_along_axis(operands[expr.detail], where, -1)[..., 0]

    return leaf


def directly(mod, scores, q_offset):
    b, h, row, column = np.indices(GRID, np.int32)
    position = row + np.reshape(np.int32(q_offset), (-1, 1, 1, 1))
    return jnp.vectorize(mod)(scores, b, h, position, column).astype(np.float32)


ARRAYS = {
    "scalar": np.float32(0.7),
    "short": normal(0, 6),
    "long": normal(1, 200),
    "by_head": normal(2, N, 9),
    "pairs": normal(3, *GRID),
    "points": normal(4, B, 12, 2),
}
IDS = np.random.default_rng(5).integers(-2, 8, (B, 12), np.int32)


def check_values_and_gradients(mod, q_offset=0):
    def split(scores, arrays):
        problem, inputs = described(
            scale=1.0, score_mod=lambda *at: mod(*at, **arrays), q_offset=q_offset
        )
        value = evaluate_function(problem.score, leaves(inputs.score_operands, scores))
        return jnp.broadcast_to(problem.scale * value, GRID)

    def whole(scores, arrays):
        return directly(lambda *at: mod(*at, **arrays), scores, q_offset)

    def results(function, *args):
        value, pull_back = jax.vjp(function, *args)
        return value, pull_back(normal(6, *GRID))

    # Scores of exactly zero tell a custom rule, such as ReLU's, from its body's derivative.
    args = (normal(7, *GRID) * (normal(8, *GRID) < 1), ARRAYS)
    actual, expected = jax.jit(lambda *a: (results(split, *a), results(whole, *a)))(*args)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-4), actual, expected)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 3 * tangents[0]))


def ids(b, index):
    return jnp.asarray(IDS)[b, index]


MODS = {
    "custom rules": lambda s, b, h, q, k, short, scalar, **_: (
        jax.nn.relu(s) + straight_through(s * scalar) + straight_through(short[k])
    ),
    "stopped gradients": lambda s, b, h, q, k, scalar, short, **_: (
        s * lax.stop_gradient(s * scalar) + jnp.exp(lax.stop_gradient(short[h]))
    ),
    "wraps and clamps": lambda s, b, h, q, k, short, long, **_: (
        s + short[3 * q - 2 * k] + long[q * k * 20 - 230]
    ),
    "fills": lambda s, b, h, q, k, short, by_head, **_: (
        jnp.take(short, 2 * q - 3 * k, fill_value=5) * s
        + by_head.at[h + q - 1, k * q].get(mode="fill", fill_value=-1)
    ),
    "clips": lambda s, b, h, q, k, short, **_: s + jnp.take(short, 2 * q - k, mode="clip"),
    "narrow indices": lambda s, b, h, q, k, long, **_: s + long[(q * k * 30).astype(np.uint8)],
    "by distance": lambda s, b, h, q, k, by_head, **_: (
        s + jnp.where(q >= k, by_head[h, q - k], jnp.sin(b * (k - q + 1)))
    ),
    "any operation by distance": lambda s, b, h, q, k, short, **_: (
        s + short[jnp.searchsorted(jnp.array([-3, 0, 1, 4]), k - q)]
    ),
    "any operation on one side": lambda s, b, h, q, k, long, **_: (
        s * jnp.sort(long * q)[h] + lax.fori_loop(0, 3, lambda i, x: x * 0.5 + long[k + i], 0.0)
    ),
    "random numbers": lambda s, b, h, q, k, **_: (
        s + jax.random.uniform(jax.random.fold_in(jax.random.key(0), k))
    ),
    "repeated rows of a long table": lambda s, b, h, q, k, long, **_: (
        s * long[ids(b, q)] + long[ids(b, k) + h]
    ),
    "whole array": lambda s, b, h, q, k, pairs, **_: s * pairs[b, h, q, k],
    "indexed in steps": lambda s, b, h, q, k, pairs, **_: s + pairs[b][:, q][h, ::2][k // 2],
    "axes out of order": lambda s, b, h, q, k, pairs, **_: s + pairs.T[k, q, 1, b],
    "diagonal and shared heads": lambda s, b, h, q, k, pairs, **_: (
        s + pairs[b, h // 2, q, k] + pairs[0, h, q, q]
    ),
    "small vectors": lambda s, b, h, q, k, points, **_: (
        s
        - jnp.linalg.norm(points[b, q] - points[b, k] + 1)
        + points[b, q] @ points[0, k]
        + jnp.stack([s, 2 * s, 1.0])[(q + k) % 3]
    ),
    "linear in the distance": lambda s, b, h, q, k, short, **_: s - short[h] * (q - k + 2),
    "half precision": lambda s, b, h, q, k, pairs, **_: (
        s + lax.stop_gradient(pairs).astype(jnp.bfloat16)[b, h, q, k]
    ),
    "constant": lambda s, b, h, q, k, **_: 2,
}


@pytest.mark.parametrize("name", MODS)
@pytest.mark.promotes
def test_values_and_gradients(name):
    check_values_and_gradients(MODS[name])


@pytest.mark.parametrize("name", ["whole array", "by distance", "linear in the distance"])
@pytest.mark.promotes
def test_offsets_shift_the_query(name):
    check_values_and_gradients(MODS[name], np.array([2, -3]))


def random_mod(seed):
    def mod(score, b, h, q, k, scalar, short, long, by_head, pairs, points):
        draw = random.Random(seed)
        integers, floats = [b, h, q, k, k - q], [score, scalar]

        def i():
            return draw.choice(integers)

        def x():
            return draw.choice(floats)

        integer_steps = [
            lambda: i() + i(),
            lambda: i() - i(),
            lambda: i() * draw.randint(-3, 3),
            lambda: i() // 2 + i() % 3,
            lambda: jnp.where(i() < i(), abs(i()), 1),
            lambda: ids(b, i()),
        ]
        float_steps = [
            lambda: short[i()] * x(),
            lambda: long[i()],
            lambda: by_head[i(), i()],
            lambda: pairs[b, i(), q, i()],
            lambda: points[i(), i()].sum(),
            lambda: jnp.tanh(x() + i()),
            lambda: jax.nn.softplus(x()) - x(),
            lambda: jnp.where(i() >= i(), x(), jnp.cos(x())),
            lambda: x() / (1 + x() ** 2),
        ]
        for _ in range(5):
            integers.append(draw.choice(integer_steps)())
            floats.append(draw.choice(float_steps)())
        return score * floats[-1] + sum(floats[-4:-1])

    return mod


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.promotes
def test_random_mods(seed):
    check_values_and_gradients(random_mod(seed), q_offset=seed % 3)


@pytest.mark.parametrize("name", ["wraps and clamps", "fills", "by distance", "whole array"])
def test_lookups_stay_in_range_wherever_a_kernel_evaluates(name):
    arrays = jax.tree.map(jnp.asarray, ARRAYS)
    problem, inputs = described(score_mod=lambda *at: MODS[name](*at, **arrays), q_offset=1)
    draw = np.random.default_rng(0)
    lookups = [expr for expr in walk(problem.score.value) if expr.op == "lookup"]
    assert lookups

    def leaf(expr):
        if expr.op == "read" and inputs.score_operands[expr.detail].size == 1:
            return inputs.score_operands[expr.detail].ravel()
        wild = draw.integers(-(2**31), 2**31, 1000) >> draw.integers(0, 31, 1000)
        return wild.astype(expr.dtype)

    for lookup in lookups:
        (index,) = evaluate(lookup.args, leaf)
        assert 0 <= index.min() and index.max() < inputs.score_operands[lookup.detail].shape[-1]


def operations(expr):
    return [part.op for part in walk(expr) if part.args]


def shapes(operands):
    return [operand.shape for operand in operands if operand.size > 1]


def test_plain_causal_attention_has_no_operand():
    problem, inputs = described(is_causal=True, scale=0.3, dropout_key=jax.random.key(0))
    assert (problem.scale, problem.score, problem.dropout) == (0.3, None, None)
    assert problem.band.upper is literal(0, np.int32)
    assert inputs.score_operands == ()


def test_alibi_is_one_multiply_add_on_the_distance():
    problem, inputs = described(score_mod=mods.alibi(mods.alibi_slopes(N)))
    score, term = problem.score.value.args
    assert (problem.scale, score.op, term.op) == (H**-0.5, "input", "mul")
    assert operations(term.args[1]) == ["sub", "convert_element_type", "abs"]
    assert shapes(inputs.score_operands) == [(1, N, 1, 1)]


def test_soft_cap_is_a_product_and_a_tanh():
    problem, _ = described(jnp.bfloat16, softcap=30.0)
    assert (problem.scale, operations(problem.score.value)) == (30, ["mul", "tanh"])


def test_t5_bias_is_one_lookup_by_distance():
    problem, inputs = described(score_mod=mods.t5_bias(normal(0, N, 32)))
    assert operations(problem.score.value).count("lookup") == 1
    assert shapes(inputs.score_operands) == [(1, N, 1, 1, T + S - 1)]


def test_index_arithmetic_stays_in_the_kernel():
    _, inputs = described(mask_mod=lambda b, h, q, k: (abs(2 * q - k) < 3) | (k + 1 < 4))
    assert inputs.score_operands == ()


def test_costly_work_on_one_side_leaves_the_kernel():
    problem, inputs = described(mask_mod=mods.chunked(3))
    assert operations(problem.mask) == ["eq"]
    assert shapes(inputs.score_operands) == [(1, 1, T, 1), (1, 1, 1, S)]


def test_a_gate_reaches_the_kernel_as_it_is():
    def prepare(gate):
        def epilogue(out, b, h, q, d):
            return out * jax.nn.sigmoid(gate[b, q, h, d].astype(np.float32))

        problem, inputs = described(jnp.bfloat16, epilogue=epilogue)
        assert "logistic" in operations(problem.epilogue.value)
        return inputs.output_operands

    gate = jnp.ones((B, T, N, H), jnp.bfloat16)
    text = jax.jit(prepare).lower(gate).as_text()
    assert "transpose" not in text and "convert" not in text and "gather" not in text
    assert [(x.shape, x.dtype) for x in prepare(gate)] == [(gate.shape, gate.dtype)]


def test_new_values_and_lengths_give_the_same_kernel():
    def problem(n):
        return described(
            queries=T + n,
            scale=0.1 * n,
            softcap=10.0 * n,
            q_offset=n,
            local_window_size=(n, 2 * n),
            dropout_rate=0.1 * n,
            dropout_key=jax.random.key(n),
            score_mod=mods.t5_bias(normal(n, N, 32)),
            mask_mod=mods.prefix_lm(n),
        )[0]

    assert problem(1) == problem(2)


def test_64_bit_values_reach_the_kernel_in_halves_and_whole():
    with jax.enable_x64(True):
        stamps = jnp.asarray(2**40 + np.arange(S) * 2**31)
        times = jnp.asarray(1.7e9 + np.arange(S))

        def mask_mod(b, h, q, k):
            return (stamps[q] >= stamps[k]) & (times[q] - times[k] < 2.5)

        problem, inputs = described(mask_mod=mask_mod)
        (mask,) = evaluate([problem.mask], leaves(inputs.score_operands))
    assert {operand.dtype.itemsize for operand in inputs.score_operands} == {4}
    np.testing.assert_array_equal(mask[0, 0], np.tri(T, S) - np.tri(T, S, -3))


def test_origins_give_a_chunk_the_positions_of_the_whole():
    def chunk(origins):
        problem, inputs = described(
            origins=origins,
            q_offset=2,
            is_causal=True,
            local_window_size=(9, None),
            query_seq_lengths=23,
            key_value_seq_lengths=11,
            mask_mod=lambda b, h, q, k: q == 2 * k,
            dropout_rate=0.5,
            dropout_key=jax.random.key(0),
        )
        roots = [*vars(problem.band).values(), problem.mask, problem.dropout.keep]
        return evaluate(roots, leaves(inputs.score_operands))

    *band, mask, keep = jax.jit(chunk)((jnp.int32(20), jnp.int32(8)))
    assert [bound.item() for bound in band] == [5, 14, 3, 3]
    np.testing.assert_array_equal(mask[0, 0], np.arange(22, 27)[:, None] == 2 * np.arange(8, 15))
    whole = jax_flash.dropout_mask(jax.random.key(0), 0.5, (B, N, 25, 15), q_offset=2)
    np.testing.assert_array_equal(keep, whole[..., 20:, 8:])


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-1, 1),))

UNTRANSLATABLE = {
    "sort": lambda s, b, h, q, k: s + jnp.sort(jnp.arange(50) * q - k)[3],
    "custom_vjp": lambda s, b, h, q, k: clipped_gradient(s),
}


@pytest.mark.parametrize("name", UNTRANSLATABLE)
@pytest.mark.promotes
def test_what_no_kernel_can_run_is_named_with_its_line(name):
    line = UNTRANSLATABLE[name].__code__.co_firstlineno
    with pytest.raises(NotImplementedError, match=rf"{name}.*test_split\.py:{line}"):
        described(score_mod=UNTRANSLATABLE[name])


def test_a_mod_is_traced_afresh_when_its_captures_change():
    captured = {}

    def mask_mod(b, h, q, k):
        return k < captured["limit"]

    for limit in (2, 5):
        captured["limit"] = jnp.int32(limit)
        problem, inputs = described(mask_mod=mask_mod)
        assert evaluate([problem.mask], leaves(inputs.score_operands))[0][0, 0, 0].sum() == limit


@pytest.mark.parametrize(
    ("setting", "argument", "is_full"),
    [
        (None, None, False),
        ("highest", None, True),
        ("F32_F32_F32", None, True),
        ("tensorfloat32", None, False),
        ("highest", lax.Precision.DEFAULT, False),
        (None, "float32", True),
        (None, (lax.Precision.DEFAULT, lax.Precision.HIGHEST), True),
        (None, lax.DotAlgorithmPreset.BF16_BF16_F32_X6, True),
    ],
)
def test_precision_follows_the_argument_and_then_the_setting(setting, argument, is_full):
    with jax.default_matmul_precision(setting):
        assert (described(precision=argument)[0].precision == lax.Precision.HIGHEST) == is_full


def test_an_infinite_slope_of_a_constant_operand_does_no_harm():
    gain = jnp.float32(2)
    problem, inputs = described(scale=1.0, score_mod=lambda s, *_: s * gain)

    def function(scores):
        return evaluate_function(problem.score, leaves(inputs.score_operands, scores))

    assert jax.jvp(function, (-np.float32(np.inf),), (np.float32(1),))[1].item() == 2
