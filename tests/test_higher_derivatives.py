"""Forward mode and second derivatives, against autodiff of the dense reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import bfloat16, float32, normal, options
from jax import NamedSharding, P
from sharding_harness import (
    AUTO,
    EXPLICIT,
    assert_matches,
    assert_only_sums,
    compile_and_run,
    make_mesh,
    on_cpu,
)

import jax_flash


def arrays(T=12, S=10, N=4, K=2, H=8, dtype=float32):
    """q, k, v, a bias, sinks, a table for a mod and a gain for the epilogue."""
    inputs = [
        normal(seed, (2, *shape, H), dtype) for seed, shape in enumerate([(T, N), (S, K), (S, K)])
    ]
    return (*inputs, normal(3, (1, N, T, S)), normal(4, (N,)), normal(5, (5,)), normal(6, (H,)))


def with_options(attention, **settings):
    """Some rows see no key, and some are padding."""

    def function(q, k, v, bias, sinks, table, gain):
        return attention(
            q,
            k,
            v,
            bias,
            sinks=sinks,
            softcap=3.0,
            is_causal=True,
            q_offset=-1,
            query_seq_lengths=np.array([q.shape[1], q.shape[1] - 3]),
            score_mod=lambda s, b, h, i, j: s * (1 + 0.1 * table[(i - j) % 5]),
            epilogue=lambda out, b, h, i, d: jnp.tanh(out * gain[d]),
            return_residual=True,
            precision="highest",
            **options.dropout(),
            **settings,
        )

    return function


def grad(function):
    def loss(*arrays):
        return sum(jnp.sin(x.astype(float32)).sum() for x in jax.tree.leaves(function(*arrays)))

    return lambda *arrays: jax.grad(loss, range(len(arrays)))(*arrays)


def jvp(function):
    return lambda *arrays: jax.jvp(function, arrays, tuple(map(jnp.cos, arrays)))[1]


# Each with whether it needs `forward_mode`.
TRANSFORMS = {
    "jvp": (jvp, True),
    "grad": (grad, True),
    "grad of jvp": (lambda f: grad(jvp(f)), True),
    "jvp of grad": (lambda f: jvp(grad(f)), False),
    "grad of grad": (lambda f: grad(grad(f)), False),
}


def ours(name, **settings):
    transform, forward_mode = TRANSFORMS[name]
    return transform(with_options(jax_flash.attention, forward_mode=forward_mode, **settings))


@functools.cache
def reference(name):
    return on_cpu(TRANSFORMS[name][0](with_options(jax_flash.reference_attention)), *arrays())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_with_options(name):
    assert_matches(on_cpu(ours(name), *arrays()), reference(name))


@pytest.mark.parametrize(
    ("name", "kind"), [("jvp", AUTO), ("jvp of grad", EXPLICIT), ("grad of grad", AUTO)], ids=str
)
def test_on_local_shards(name, kind):
    mesh = make_mesh(kind)
    specs = (P(None, "data", "model"), P(), P(), P(None, "model", "data"), P("model"), P(), P())
    placed = jax.device_put(arrays(), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        results, hlo = compile_and_run(ours(name), *placed)
    assert_matches(results, reference(name))
    assert_only_sums(hlo)


def test_many_tiles_with_nan_in_the_padding():
    ids = np.minimum(np.arange(1100) // 450, 2)[None]

    def second_derivative(attention):
        return grad(grad(functools.partial(attention, segment_ids=ids, pad_segment_id=2)))

    clean = [normal(seed, (1, 1100, 1, 4)) for seed in range(3)]
    dirty = [np.where((ids == 2)[..., None, None], np.nan, array) for array in clean]
    assert_matches(
        on_cpu(second_derivative(jax_flash.attention), *dirty),
        on_cpu(second_derivative(jax_flash.reference_attention), *clean),
    )


def test_hessian():
    q, k, v = arrays(T=3, S=3, N=2, K=1, H=2)[:3]

    def hessian(attention):
        return on_cpu(jax.hessian(lambda k: jnp.sin(attention(q, k, v, is_causal=True)).sum()), k)

    assert_matches(hessian(jax_flash.attention), hessian(jax_flash.reference_attention))


def test_forward_mode_still_transposes_to_the_backward_pass():
    jaxpr = jax.jit(ours("grad")).trace(*arrays()).jaxpr
    assert "jax_flash_backward" in str(jaxpr)
    assert "jax_flash_vjp" not in str(jaxpr)


@pytest.mark.parametrize("name", ["jvp", "jvp of grad", "grad of grad"])
def test_sixteen_bits(backend, name):
    """A kernel's statistics meet the derivatives of the XLA path."""
    transform, forward_mode = TRANSFORMS[name]
    inputs = arrays(T=200, S=200, N=2, H=64, dtype=bfloat16)[:3]
    attention = functools.partial(
        jax_flash.attention, is_causal=True, implementation=backend, forward_mode=forward_mode
    )
    dense = transform(functools.partial(jax_flash.reference_attention, is_causal=True))
    exact = on_cpu(dense, *(array.astype(float32) for array in inputs))
    results = jax.device_get(jax.jit(transform(attention))(*inputs))
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True):
        # Each of a few intermediate arrays is rounded to 8 bits.
        assert np.linalg.norm(result.astype(float32) - wanted) < 2**-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["jvp", "jvp of grad", "grad of grad"])
def test_memory_is_linear(name):
    transform, forward_mode = TRANSFORMS[name]
    function = jax.jit(transform(functools.partial(jax_flash.attention, forward_mode=forward_mode)))
    length, cpu = 2**17, jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    q = jax.ShapeDtypeStruct((1, length, 1, 64), float32, sharding=cpu)
    extra = function.lower(q, q, q).compile().memory_analysis().temp_size_in_bytes
    assert extra < 50 * (length * 64 * 4)
