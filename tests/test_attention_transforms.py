"""Attention under JAX's transformations on one device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Expected, assert_close, assert_same_bits, expect, normal, random_call, run
from harness.calls import attention_on, stage
from harness.options import KEY, alibi, band, documents, dropout, gated, gpu, prefix_lm

import jax_flash

T, S, N = 140, 150, 4


def loaded_call(seed):
    """A call with an operand of every kind, all of which depend on the seed."""
    call = random_call(
        2, T, S, N, K=2, seed=seed, residual_cotangent=True,
        **band([seed, 20], 100 + seed, 30, [T - seed, 100], [S, 140 - seed]),
        **dropout(0.1 + seed / 10, KEY + seed),
        scale=np.float32(0.1 + seed / 50),
        bias=normal(seed, (N, T, S)),
        sinks=normal(seed, N),
        segment_ids=(documents(*[[60 + seed, 80 - seed]] * 2), documents(*[[70, 80]] * 2)),
        score_mod=alibi(N),
        mask_mod=prefix_lm([40 + seed, 90]),
        epilogue=gated((2, T, N, 64), np.float32),
    )  # fmt: skip
    mods = {name: call.options[name] for name in ("score_mod", "epilogue")}
    return call.replace(**jax.tree.map(lambda x: x * (1 + seed), mods))


def causal_call(seed):
    return random_call(2, T, S, N, K=2, seed=seed, is_causal=True)


def varying(make_call, names, count=3):
    """Calls that share all but the named operands and the cotangents."""
    names = [*names, "out_cotangent", "residual_cotangent"]
    first = make_call(0)
    operands = [vars(call) | call.options for call in map(make_call, range(count))]
    return [first.replace(**{name: own[name] for name in names}) for own in operands]


def stack_arguments(calls):
    """Returns `stage`'s arguments, stacked where the calls differ, and their `in_axes`."""
    arguments = [stage(None, call)[1] for call in calls]
    stacked = jax.tree.map(lambda *xs: xs[0] if xs[0] is xs[-1] else np.stack(xs), *arguments)
    return stacked, jax.tree.map(lambda *xs: None if xs[0] is xs[-1] else 0, *arguments)


def stack_expected(calls, summed=()):
    each = [expect(call)[0] for call in calls]
    stacked = {}
    for name in each[0]:
        values, bounds, dtypes = zip(*(expected[name] for expected in each), strict=True)
        join = sum if name in summed else np.stack
        stacked[name] = Expected(join(values), join(bounds), dtypes[0])
    return stacked


def check_vmap(backend, calls, inside_grad):
    __tracebackhide__ = True
    arguments, axes = stack_arguments(calls)
    attention, summed = attention_on(backend), ()
    if inside_grad:
        function, _ = stage(attention, calls[0], lambda forward: jax.vmap(forward, axes[:2]))
        summed = [f"d{name}" for name, axis in axes[0].items() if axis is None]
    else:
        function = jax.vmap(stage(attention, calls[0])[0], axes)
    assert_close(jax.jit(function)(*arguments), stack_expected(calls, summed))


SUBSETS = ["".join(names) for size in (1, 2, 3) for names in itertools.combinations("qkv", size)]


@pytest.mark.parametrize("names", SUBSETS)
def test_vmap_inside_grad(backend, names):
    check_vmap(backend, varying(causal_call, names), inside_grad=True)


@pytest.mark.parametrize("names", ["", "q", "kv"], ids=["cotangent alone", "q", "kv"])
def test_vmap_around_grad(backend, names):
    check_vmap(backend, varying(causal_call, names), inside_grad=False)


@pytest.mark.parametrize(
    ("names", "inside_grad"),
    [
        ("dropout_key", True),
        ("bias sinks epilogue query_seq_lengths segment_ids", True),
        ("scale score_mod mask_mod q_offset local_window_size dropout_rate", False),
        ("q k v key_value_seq_lengths", False),
    ],
)
def test_vmap_over_options(backend, names, inside_grad):
    check_vmap(backend, varying(loaded_call, names.split(), count=2), inside_grad)


def test_nested_vmap_over_inner_axes(backend):
    """The outer level maps queries by axis 1, the inner one keys and values by axis 2."""
    queries = [causal_call(seed) for seed in range(2)]
    keys = [causal_call(seed) for seed in range(2, 5)]
    grid = [[key.replace(q=query.q) for key in keys] for query in queries]

    def gradients(q, k, v, cotangent):
        function, _ = stage(attention_on(backend), keys[0])
        return function({"q": q, "k": k, "v": v}, {}, cotangent, None)

    nested = jax.vmap(jax.vmap(gradients, (None, 2, 2, 0)), (1, None, None, None))
    results = jax.jit(nested)(
        np.stack([call.q for call in queries], 1),
        np.stack([call.k for call in keys], 2),
        np.stack([call.v for call in keys], 2),
        np.stack([call.out_cotangent for call in keys]),
    )
    for i, row in enumerate(grid):
        assert_close({name: np.asarray(x)[i] for name, x in results.items()}, stack_expected(row))


def test_eager(backend):
    call = random_call(2, T, S, N, K=2, **dropout())
    function, arguments = stage(attention_on(backend), call)
    assert_close(function(*arguments), expect(call)[0])


def test_scan(backend):
    calls = [random_call(2, T, S, N, K=2, seed=i, **dropout(key=KEY + i)) for i in range(3)]
    function, _ = stage(attention_on(backend), calls[0])
    scan = jax.jit(lambda xs: jax.lax.scan(lambda _, x: (None, function(*x)), None, xs)[1])
    assert_close(scan(stack_arguments(calls)[0]), stack_expected(calls))


@pytest.mark.parametrize("policy", [None, jax_flash.checkpoint_policy], ids=["nothing", "named"])
def test_checkpoint(backend, policy):
    call = random_call(2, T, S, N, K=2, **dropout())
    function, arguments = stage(
        attention_on(backend), call, lambda forward: jax.checkpoint(forward, policy=policy)
    )
    assert_close(jax.jit(function)(*arguments), expect(call)[0])


def test_checkpoint_policy_spares_the_backward_pass_a_second_forward(backend):
    def forward_calls(policy):
        def layer(x, weight):
            projected = x * weight
            return x + attention_on(backend)(projected, projected, projected), None

        def loss(x, weights):
            return jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0].sum()

        jaxpr = jax.make_jaxpr(jax.grad(loss))(causal_call(0).q, np.ones(4, jnp.bfloat16))
        return str(jaxpr).count("jax_flash_forward[")

    assert (forward_calls(None), forward_calls(jax_flash.checkpoint_policy)) == (2, 1)


@pytest.mark.parametrize("name", ["k", gpu("q"), gpu("v"), "bias"])
def test_gradient_of_one_operand_alone(backend, name):
    call = random_call(2, T, S, N, K=2, bias=normal(0, (2, N, T, S)), residual_cotangent=True)

    def only(forward):
        def stopped(floats, traced):
            return forward(jax.lax.stop_gradient(floats) | {name: floats[name]}, traced)

        return stopped

    function, arguments = stage(attention_on(backend), call, only)
    gradient = jax.jit(lambda *xs: function(*xs)[f"d{name}"])(*arguments)
    assert_close({f"d{name}": gradient}, {f"d{name}": expect(call)[0][f"d{name}"]})


def test_gradient_of_the_residual_alone(backend):
    call = random_call(2, T, S, N, K=2, residual_cotangent=True)

    def loss(*qkv):
        _, residual = attention_on(backend)(*qkv, return_residual=True)
        return jnp.vdot(residual, call.residual_cotangent)

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(call.q, call.k, call.v)
    results = dict(zip(("dq", "dk", "dv"), gradients, strict=True))
    expected, _ = expect(call.replace(out_cotangent=0 * call.out_cotangent))
    assert_close(results, {name: expected[name] for name in results})


def test_a_second_trace_gives_the_same_bits(backend):
    assert_same_bits(run(backend, causal_call(0)), run(backend, causal_call(0)))
