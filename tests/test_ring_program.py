"""What a ring does besides its results: its steps, its transfers, its memory and its kernels."""

import collections
import functools
import itertools
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import ring_harness
from harness import assert_close, expect, normal, options, random_call
from harness.calls import stage
from jax import P
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh
from ring_harness import DEVICES, on_mesh, ring_mesh, traced_training, training_step
from sharding_harness import QUICK_COMPILE, collectives

import jax_flash
from jax_flash.cuda.launch import FFI_TARGET
from jax_flash.ring.layout import chunks_held
from jax_flash.ring.route import plan_legs

CAUSAL = (-math.inf, 0)
TRANSFER, PASSES = "ppermute", ("jax_flash_forward", "jax_flash_backward")


def steps_of(legs):
    """The shift and the pairs, (devices, pairs, fields), of each step."""
    steps = [(leg.arrives, pairs) for leg in legs for pairs in leg.pairs.swapaxes(0, 1)]
    return zip(np.cumsum([arrives for arrives, _ in steps]), (p for _, p in steps), strict=True)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_route_visits_each_visible_score_once(layout):
    edges = (-math.inf, -100, -7, -3, -2, 0, 1, 3, 4, 12, math.inf)
    for devices, bounds in itertools.product((1, 2, 5), itertools.combinations(edges, 2)):
        held = chunks_held(layout, devices)
        visits = np.zeros((3 * held.size, 4 * held.size), int)
        for shift, pairs in steps_of(plan_legs(held, 3, 4, bounds)):
            for device, own in enumerate(pairs):
                for query_start, key_start, row, column in own:
                    assert row == 3 * held[device, query_start // 3]
                    assert column == 4 * held[(device - shift) % devices, key_start // 4]
                    visits[row : row + 3, column : column + 4] += 1
        distance = np.arange(visits.shape[1]) - np.arange(len(visits))[:, None]
        assert visits.max() == 1
        assert visits[(bounds[0] <= distance) & (distance <= bounds[1])].all(), (devices, bounds)


@pytest.mark.parametrize("devices", [8, 64])
def test_causal_zigzag_is_balanced_and_runs_no_empty_pair(devices):
    legs = plan_legs(chunks_held("zigzag", devices), 16, 16, CAUSAL)
    assert len(legs) == 3
    for shift, pairs in steps_of(legs):
        kinds = np.sort(np.sign(pairs[..., 3] - pairs[..., 2]))
        assert kinds.tolist() == [[-1, -1] if shift else [-1, 0, 0]] * devices


def test_window_visits_only_the_neighbours():
    legs = plan_legs(chunks_held("contiguous", 64), 16, 16, (-17, 1))
    assert [shift for shift, _ in steps_of(legs)] == [0, 1, 2, 63]


@functools.cache
def compiled(devices, length):
    traced = traced_training(ring_mesh(devices=devices), (1, length, 4, 64), 1, "contiguous")
    return traced.lower().compile(QUICK_COMPILE)


def test_only_local_keys_values_and_their_sums_move():
    hlo = compiled(DEVICES, 1024).as_text()
    assert collectives(hlo).keys() == {"collective-permute"}
    assert set(re.findall(r"(\[[\d,]+\])\S* collective-permute\(", hlo)) == {"[1,1024,1,64]"}


def test_memory_follows_the_local_length():
    def memory(devices, length):
        return compiled(devices, length).memory_analysis().temp_size_in_bytes

    assert memory(DEVICES, 1024) < 1.02 * memory(DEVICES // 2, 1024)
    assert memory(DEVICES, 8192) < 8 * memory(DEVICES, 1024)


def bodies(jaxpr, runs=1):
    """The jaxpr and all those within it, each with how often it runs."""
    yield jaxpr, runs
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from bodies(inner, runs * equation.params.get("length", 1))


@functools.cache
def causal_training():
    return traced_training(ring_mesh(), (1, 8, 4, 6), 2, is_causal=True).jaxpr.jaxpr


def test_passes_and_transfers_are_as_few_as_can_be():
    counts = collections.Counter()
    for body, runs in bodies(causal_training()):
        for equation in body.eqns:
            if (name := equation.primitive.name) in (TRANSFER, *PASSES):
                counts[name, str(equation.invars[0].aval.dtype)] += runs
    assert counts == {
        **{(name, "bfloat16"): 2 * DEVICES + 1 for name in PASSES},
        # Keys and values in both passes, and the finished gradients on their way home.
        (TRANSFER, "bfloat16"): 2 * 2 * (DEVICES - 1) + 2,
        (TRANSFER, "float32"): 2 * (DEVICES - 1),
    }


def test_transfers_and_work_of_one_step_do_not_wait_for_each_other():
    loops = [body for body, runs in bodies(causal_training()) if runs == DEVICES - 2]
    found = []
    for body in loops:
        # For each variable, the transfers and passes of this step that it comes from.
        causes = collections.defaultdict(set)
        for equation in body.eqns:
            before = set().union(*(causes[id(variable)] for variable in equation.invars))
            if (name := equation.primitive.name) in (TRANSFER, *PASSES):
                assert not before, f"{name} waits for {before}"
                before = {name}
                found.append(name)
            causes.update((id(variable), before) for variable in equation.outvars)
    assert collections.Counter(found) == {TRANSFER: 2 + 4, **dict.fromkeys(PASSES, 2)}


def test_checkpoint_policy_saves_a_trip_around_the_ring():
    def forward_passes(policy):
        attention = jax.checkpoint(on_mesh(ring_mesh(), "contiguous"), policy=policy)
        gradient = jax.grad(lambda x: (attention(x, x, x) ** 2).sum())
        return str(jax.make_jaxpr(gradient)(normal(0, (1, 8, 2, 4)))).count("jax_flash_forward[")

    assert forward_passes(None) == 2 * forward_passes(jax_flash.checkpoint_policy) > 0


def test_shards_of_the_batch_do_not_share_a_dropout_mask():
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "ring"))
    ring = on_mesh(mesh, "contiguous", P("data", "ring"))
    zeros, key = np.zeros((2, 8, 1, 1), np.float32), jax.random.key(5)
    identity = np.broadcast_to(np.eye(8, dtype=np.float32)[:, None], (2, 8, 1, 8))

    def masks():
        out = ring(zeros, zeros, identity, dropout_rate=0.5, dropout_key=key)
        keys = (jax.random.fold_in(key, shard) for shard in range(2))
        return out[:, :, 0] > 0, [jax_flash.dropout_mask(k, 0.5, (1, 8, 8))[0] for k in keys]

    np.testing.assert_array_equal(*jax.jit(masks, compiler_options=QUICK_COMPILE)())


def test_all_steps_share_their_kernels(monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")
    traced = ring_harness.traced_for_gpus(jax.devices("cpu"))
    module = traced.lower(lowering_platforms=("cuda",)).as_text()
    launches = [line for line in module.splitlines() if FFI_TARGET in line]
    cubins = {re.search(r'cubin = "([^"]*)"', line)[1] for line in launches}
    # The forward pass, the row terms and the backward pass.
    assert len(cubins) == 3
    assert all("<1x512x8x64xbf16>" in line for line in launches)


@pytest.mark.gpu
def test_ring_of_one_gpu_runs_the_kernels():
    """The window and the documents leave whole tiles of a pair unvisited."""
    call = random_call(2, 768, N=2, K=1, residual_cotangent=True, **options.dropout()).replace(
        is_causal=True,
        local_window_size=(100, 0),
        segment_ids=options.documents([300, 1, 467], [768]),
        sinks=normal(1, (2,)),
        score_mod=options.relative_table(2),
    )
    expected, call = expect(call)
    ring = on_mesh(Mesh(jax.devices()[:1], ("ring",)), "zigzag", implementation="cuda")
    function, arguments = stage(ring, call)
    assert_close(jax.device_get(jax.jit(function)(*arguments)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_kernels_run_every_step_of_a_longer_ring(layout):
    """Under `vmap` the transfers are shuffles, so one GPU can stand for four."""
    expected, call = expect(random_call(1, 1600, N=4, K=2, H=128, is_causal=True))
    order = jax_flash.to_zigzag(np.arange(1600), 4, 0) if layout == "zigzag" else np.arange(1600)
    shards = [x[0, order.reshape(4, -1)] for x in (call.q, call.k, call.v, call.out_cotangent)]
    step = jax.vmap(training_step(layout, is_causal=True, implementation="cuda"), axis_name="ring")
    results = {
        name: np.concatenate(array)[None, np.argsort(order)]
        for name, array in zip(
            ("out", "dq", "dk", "dv"), jax.device_get(jax.jit(step)(*shards)), strict=True
        )
    }
    assert_close(results, {name: expected[name] for name in results})


@pytest.mark.gpu
def test_eight_gpus_compile_under_a_mock_topology():
    flags = f"{os.environ['XLA_FLAGS']} --xla_gpu_shard_autotuning=false"
    environment = os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, ring_harness.__file__]
    hlo = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert collectives(hlo).keys() == {"collective-permute"}
    launches = [line for line in hlo.splitlines() if FFI_TARGET in line]
    assert launches and all("[1,512,8,64]" in line for line in launches)
