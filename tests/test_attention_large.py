"""Sizes of real models, and beyond 32-bit offsets and CUDA's grids, with inputs made on the GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Call, Expected, assert_close, assert_same_bits, expect, float32
from harness.calls import attention_on, stage
from harness.device_calls import device_call, noise
from harness.options import documents

import jax_flash


@pytest.fixture(params=["default", "sm80", "xla"])
def implementation(request, use_family):
    """Unlike `backend`, this runs the XLA path on the GPU too."""
    use_family(request.param)
    return "xla" if request.param == "xla" else "cuda"


def pick(arrays, where):
    return jax.device_get(jax.jit(lambda arrays: jax.tree.map(lambda x: x[where], arrays))(arrays))


def check_part(backend, call, where):
    """`where` picks examples or heads, which must equal themselves run alone."""
    __tracebackhide__ = True
    function, arguments = stage(attention_on(backend), call)
    results = pick(jax.jit(function)(*arguments), where)
    part = call.replace(
        **pick(call.differentiable() | {"out_cotangent": call.out_cotangent}, where)
    )
    assert_close(results, expect(part)[0])


@pytest.mark.large
@pytest.mark.parametrize(
    ("B", "T", "S", "N", "K", "H"),
    [(8300, 1, 1, 16, 16, 128), (8300, 128, 3, 16, 1, 128), (8300, 2, 128, 16, 16, 128)],
    ids=["one token", "q over 4 GiB", "k and v over 4 GiB"],
)
def test_32_bit_offsets(implementation, B, T, S, N, K, H):
    check_part(implementation, device_call(B, T, S, N, K, H), np.array([0, 4096, 8192, B - 1]))


@pytest.mark.large
def test_bias_over_4_gib(implementation):
    B, T, N = 1152, 1024, 2
    call = device_call(B, T, T, N, N, 64, bias=noise(99, (B, N, T, T)))
    check_part(implementation, call, np.s_[-1:])


@pytest.mark.large
@pytest.mark.parametrize(("B", "N"), [(70_000, 1), (1, 70_000)])
def test_more_examples_or_heads_than_a_grid_axis_holds(implementation, B, N):
    call = device_call(B, 3, 5, N, N, 64)
    check_part(implementation, call, np.s_[-5000:] if B > N else np.s_[:, :, -5000:])


@pytest.mark.large
def test_131072_tokens_with_new_documents_at_every_step(backend, family):
    T = 131_072
    call = device_call(1, T, T, 2, 1, 128, is_causal=True, segment_ids=documents([T]))
    function = jax.jit(stage(attention_on(backend), call)[0])
    arrays = {name: getattr(call, name) for name in ("q", "k", "v", "out_cotangent")}
    for last in (700, 333):
        ids = documents([T - 60_000 - last, 60_000, last])
        _, arguments = stage(None, call.replace(segment_ids=ids))
        results = function(*arguments)
        assert_same_bits(jax.device_get(function(*arguments)), jax.device_get(results))
        alone = Call(options={"is_causal": True}, **pick(arrays, np.s_[:, -last:]))
        assert_close(pick(results, np.s_[:, -last:]), expect(alone)[0])


@pytest.mark.large
def test_a_million_tokens(backend, family, T=2**20 + 77):
    """Only a few queries have a cotangent, so those alone give the right dk and dv in full."""
    rows = np.r_[np.linspace(T // 50, T - 9, 28, dtype=np.int32), T - 4 : T].astype(np.int32)
    call = device_call(1, T, T, 1, 1, 64, is_causal=True)

    @jax.jit
    def sampled(q, k, v, cotangent):
        mask = jnp.arange(T, dtype=np.int32)[None] <= rows[:, None]
        few = [x.astype(float32) for x in (q[:, rows], k, v, cotangent[:, rows])]
        function, arguments = stage(
            attention_on("reference"), Call(*few[:3], {"mask": mask}, few[3])
        )
        return function(*arguments), jnp.zeros_like(cotangent).at[:, rows].set(cotangent[:, rows])

    right, cotangent = sampled(call.q, call.k, call.v, call.out_cotangent)
    function, arguments = stage(attention_on(backend), call.replace(out_cotangent=cotangent))
    results = jax.jit(function)(*arguments)
    results |= pick({name: results[name] for name in ("out", "residual", "dq")}, np.s_[:, rows])

    @jax.jit
    def worst_row(result, right):
        return (jnp.abs(result.astype(float32) - right).max(-1) / jnp.abs(right).max(-1)).max()

    # Four roundings to bfloat16 of a row's largest element.
    errors = {name: worst_row(results[name], right[name]) for name in ("out", "dq", "dk", "dv")}
    assert_close(errors, dict.fromkeys(errors, Expected(0.0, 4 * 2.0**-7)))
    np.testing.assert_allclose(results["residual"], right["residual"], atol=1e-3)


@pytest.mark.large
def test_one_example_of_over_2_to_the_31_elements(backend, family, T=2**20 + 77):
    call = device_call(1, T, T, 16, 1, 128, local_window_size=(20, 0))
    function, arguments = stage(attention_on(backend), call)
    arrays = call.differentiable() | {"out_cotangent": call.out_cotangent}
    results = pick(jax.jit(function)(*arguments), np.s_[:, -120:])
    expected = expect(call.replace(**pick(arrays, np.s_[:, -140:])))[0]
    last = {name: Expected(x.value[:, 20:], x.bound[:, 20:]) for name, x in expected.items()}
    assert_close(results, last)


@pytest.mark.large
def test_a_cache_of_over_2_to_the_32_elements(backend, pages=2**18 + 9):
    cache, table = noise(1, (pages, 16, 8, 128)), np.int32([[-1, 3, pages // 2, -5]]) % pages
    call = device_call(1, 1, 64, 16, 8, 128)
    out = jax_flash.paged_attention(call.q, cache, cache, table, [64], implementation=backend)
    keys = pick(cache, table[0]).reshape(call.k.shape)
    expected = expect(Call(np.asarray(call.q), keys, keys, {}, np.asarray(out)), gradients=False)[0]
    assert_close({"out": out}, {"out": expected["out"]})


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("H", [64, 128, 256])
def test_a_training_step_that_fills_the_gpu_many_times(backend, H, is_causal):
    call = device_call(4, 2048, 2048, 16, 16, H, is_causal=is_causal)
    check_part(backend, call, np.s_[2:3, :, 11:12])
