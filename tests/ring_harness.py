"""Rings with the signature of `attention`: they take and return whole sequences, in order."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh
from sharding_harness import AUTO, make_mesh

import jax_flash

DEVICES = 8


def ring_mesh(kind=AUTO, devices=DEVICES):
    return make_mesh(kind, shape=(devices,), names=("ring",))


def on_mesh(mesh, layout, spec=None, axis_name="ring", check_vma=True, manual=(), **settings):
    spec = spec or P(None, axis_name)
    specs = {"in_specs": (spec, spec, spec, P(*spec[:2])), "out_specs": spec}
    devices = np.prod([mesh.shape[name] for name in np.atleast_1d(axis_name)])

    def reorder(helper, arrays):
        return jax.tree.map(lambda x: helper(x, devices) if layout == "zigzag" else x, arrays)

    def attention(q, k, v, segment_ids=None, **options):
        @jax.shard_map(mesh=mesh, check_vma=check_vma, axis_names=set(manual), **specs)
        def ring(q, k, v, ids):
            return jax_flash.ring_attention(
                q, k, v, segment_ids=ids, axis_name=axis_name, layout=layout, **settings, **options
            )

        results = ring(*reorder(jax_flash.to_zigzag, (q, k, v, segment_ids)))
        return reorder(jax_flash.from_zigzag, results)

    return attention


def training_step(layout, **options):
    """One device's output and gradients."""
    attend = functools.partial(jax_flash.ring_attention, axis_name="ring", layout=layout, **options)

    def step(q, k, v, cotangent):
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(cotangent)

    return step


def traced_training(mesh, shape, key_heads, layout="zigzag", **options):
    """Both passes on bfloat16 sequences that are already split. `shape` is one device's query."""
    step = training_step(layout, **options)
    spec, (batch, length, heads, dim) = P(None, "ring"), shape
    q, k = (
        jax.ShapeDtypeStruct(
            (batch, length * mesh.size, n, dim), jnp.bfloat16, sharding=NamedSharding(mesh, spec)
        )
        for n in (heads, key_heads)
    )
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec)).trace(q, k, k, q)


def traced_for_gpus(devices):
    mesh = Mesh(devices, ("ring",))
    return traced_training(mesh, (1, 1024, 8, 64), 2, is_causal=True, implementation="cuda")


if __name__ == "__main__":
    # Compiles for eight GPUs on one, which needs a process of its own.
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    sys.stdout.write(traced_for_gpus(jax.devices()).lower().compile().as_text())
