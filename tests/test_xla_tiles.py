"""The XLA path on tiles so small that little calls loop over every axis."""

import jax
import numpy as np
import pytest
from harness import bfloat16, check, float32, normal, options, random_call

import jax_flash
from jax_flash import xla


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    schedule = xla.Schedule(rows=16, columns=16, scores=2 * 16 * 16)
    monkeypatch.setattr(xla, "CPU", schedule)
    monkeypatch.setattr(xla, "ACCELERATOR", schedule)


def little_call(**changes):
    """Both lengths end in a tile that overlaps its neighbour."""
    sizes = {"B": 3, "T": 53, "S": 70, "N": 4, "K": 2, "H": 8, "dtype": float32}
    return random_call(**sizes | changes, residual_cotangent=True)


def test_bands():
    band = options.band([5, -20, 40], 18, 3, [53, 50, 17], [70, 33, 49], B=3)
    check("xla", little_call(**band, **options.dropout()))


@pytest.mark.parametrize("heads", [4, 1], ids=["one-example-a-tile", "two-examples-a-tile"])
def test_segments_with_operand_gradients(heads):
    ids = options.documents([20, 1, 30, 19], [70], [3, 40, 27], [35, 35])
    call = little_call(
        B=4,
        N=heads,
        K=(heads + 1) // 2,
        segment_ids=(ids[:, :53], ids),
        pad_segment_id=1,
        is_causal=True,
        bias=normal(7, (1, heads, 53, 70)),
        sinks=normal(8, heads),
        scale=np.float32(0.3),
        score_mod=options.relative_table(heads),
    )
    check("xla", call)


def test_mask_and_two_batch_axes():
    mask = normal(7, (2, 1, 1, 53, 70)) > 2.5
    check("xla", little_call(B=(2, 2), mask=mask, bias=normal(8, (1, 2, 1, 1, 70)), dtype=bfloat16))


def test_keys_shared_by_a_vmapped_axis():
    q, k, v = normal(0, (3, 40, 2, 8)), normal(1, (40, 1, 8)), normal(2, (40, 1, 8))

    def gradients(attention, **settings):
        def loss(q, k, v):
            return (attention(q, k, v, precision="highest", **settings) ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)), (0, None, None)))(q, k, v)

    ours = gradients(jax_flash.attention, implementation="xla")
    for result, wanted in zip(ours, gradients(jax_flash.reference_attention), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-5)
