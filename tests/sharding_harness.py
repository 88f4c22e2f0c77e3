"""Runs calls on meshes of CPU devices, and reads the collectives of what was compiled."""

import collections
import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from harness import float32, normal, options, random_call
from harness.calls import stage
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh
from jax.tree_util import Partial

import jax_flash

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
B, T, S, N, H = 4, 24, 20, 8, 6
# These calls are too small for optimised code to repay its compilation.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def make_mesh(*types, shape=(2, 4), names=("data", "model"), order=None):
    devices = np.array(jax.devices("cpu"))[order or slice(math.prod(shape))]
    return Mesh(devices.reshape(shape), names, types * (len(shape) // len(types)))


def small_call(**changes):
    return random_call(**{"B": B, "T": T, "S": S, "N": N, "H": H, "dtype": float32} | changes)


def indexable(array):
    """JAX 0.10 cannot index an Explicit axis. In a mod, this `reshard` moves nothing."""
    return jax.reshard(array, P()) if any(jax.typeof(array).sharding.spec) else array


def call_with_every_option(**sizes):
    """Each mod depends on every index, so a shard that saw local indices would be wrong."""

    def score_mod(score, b, h, q_idx, kv_idx, table):
        distance = jnp.clip(kv_idx - q_idx, -4, 3) + 4
        pattern = ((b + h + q_idx) * kv_idx % 7).astype(score.dtype)
        return score + indexable(table)[h, distance] + 0.01 * pattern

    def epilogue(out, b, h, q_idx, d_idx, gate, gain):
        gate = indexable(gate)[b, q_idx, h, d_idx]
        return out * gate * gain[d_idx] + 0.1 * ((b + h + q_idx * d_idx) % 3).astype(out.dtype)

    ids = np.arange(T, dtype=np.int32) // 9 + np.arange(B, dtype=np.int32)[:, None] % 2
    return small_call(
        bias=normal(20, (1, N, T, S)),
        mask=normal(21, (B, 1, T, S)) > -1.5,
        scale=np.float32(0.4),
        softcap=8.0,
        sinks=normal(22, (N,)),
        segment_ids=(ids, ids[:, :S]),
        pad_segment_id=3,
        score_mod=Partial(score_mod, table=normal(23, (N, 8))),
        mask_mod=Partial(lambda b, h, q_idx, kv_idx: (b + h + q_idx + kv_idx) % 11 != 0),
        epilogue=Partial(epilogue, gate=normal(24, (B, T, N, H)), gain=normal(25, (H,))),
        residual_cotangent=True,
        **options.band([0, 2, -1, 1], 7, 1, [24, 15, 20, 5], [20, 20, 13, 17], B=B),
        **options.dropout(),
        **sizes,
    )


CALLS = {
    "every option": lambda: call_with_every_option(K=4),
    "causal": lambda: small_call(is_causal=True),
    "shared bias": lambda: small_call(K=4, bias=normal(20, (1, N, T, S)), is_causal=True),
    "one key head": lambda: small_call(K=1),
    "two key heads": lambda: small_call(K=2, **options.dropout()),
    "three key heads": lambda: small_call(N=12, K=3),
    "odd sizes": lambda: small_call(B=3, N=6, K=3, T=21, is_causal=True, **options.dropout()),
}


@functools.cache
def on_one_device(name):
    function, arguments = stage(jax_flash.attention, CALLS[name]())
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*arguments))


def fitted(mesh, spec, array):
    """`spec`, without what does not divide the array's axes."""

    def fit(entry, size):
        axes = (entry,) if isinstance(entry, str) else entry or ()
        while size % math.prod(mesh.shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes or None

    return NamedSharding(mesh, P(*map(fit, spec, array.shape)))


def shardings_for(mesh, arguments, batch=None, heads=None, rows=None, keys=None):
    """Splits the floats of a staged call as a model would, and replicates the rest."""
    floats, traced, *cotangents = arguments
    like_query = (batch, rows, heads)
    specs = {"q": like_query, "gate": like_query, "bias": (batch, heads, rows, keys)}
    specs |= dict.fromkeys("kv", (batch, keys, heads)) | dict.fromkeys(["sinks", "table"], (heads,))
    return (
        {name: fitted(mesh, specs.get(name, ()), array) for name, array in floats.items()},
        {position: NamedSharding(mesh, P()) for position in traced},
        *jax.tree.map(lambda array: fitted(mesh, like_query, array), cotangents),
    )


def run_on_mesh(name, mesh, attention=jax_flash.attention, set_mesh=True, **split):
    """Returns the results of a call in `CALLS`, and its compiled HLO."""
    function, arguments = stage(attention, CALLS[name]())
    arguments = jax.device_put(arguments, shardings_for(mesh, arguments, **split))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        return compile_and_run(function, *arguments)


def compile_and_run(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile(QUICK_COMPILE)
    return jax.device_get(compiled(*arguments)), compiled.as_text()


def on_cpu(function, *arrays):
    """The results on one device."""
    return compile_and_run(function, *jax.device_put(arrays, jax.devices("cpu")[0]))[0]


def run_split(mesh, function, arrays, specs):
    """The results with the arrays split over the mesh, and the compiled HLO."""
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        return compile_and_run(function, *placed)


def collectives(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", hlo))


def assert_only_sums(hlo):
    """Nothing moves between devices, except to sum gradients."""
    assert collectives(hlo).keys() <= {"all-reduce"}, collectives(hlo)


def assert_matches(results, expected):
    """Only the order of float32 sums may differ."""
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for (path, result), wanted in zip(
        jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True
    ):
        wanted = np.asarray(wanted)
        bound = 2e-5 * np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(result, wanted, 0, bound, False, str(path), strict=True)
