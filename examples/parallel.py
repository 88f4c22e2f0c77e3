"""Ways to spread a training step over devices. Only `ring` needs another attention call."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from gpt import GPT, Params
from jax import Array

import jax_flash


class State(NamedTuple):
    params: Params
    optimizer: Any


class Trainer(NamedTuple):
    state: State
    # (state, tokens, dropout key) -> (state, loss)
    step: Callable[[State, np.ndarray, Array], tuple[State, Array]]
    # Returns one whole copy of the parameters, on the host.
    fetch: Callable[[State], Params] = lambda state: jax.device_get(state.params)


def single(model: GPT, optimizer: Any, params: Params) -> Trainer:
    """One device, or wherever `params` and the tokens already are."""
    return Trainer(State(params, optimizer.init(params)), jax.jit(_make_step(model, optimizer)))


def sharded(model: GPT, optimizer: Any, params: Params) -> Trainer:
    """Data and tensor parallelism under `jit`. It draws the dropout masks that one device would."""
    ways = math.gcd(2, jax.device_count(), model.heads)
    shape, auto = (jax.device_count() // ways, ways), jax.sharding.AxisType.Auto
    mesh = jax.make_mesh(shape, ("data", "model"), (auto, auto))
    specs = model.partition_specs("model")
    params = jax.device_put(params, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    state, step, _ = single(model, optimizer, params)
    by_example = jax.NamedSharding(mesh, jax.P("data"))
    return Trainer(state, lambda s, tokens, key: step(s, jax.device_put(tokens, by_example), key))


def pmap(model: GPT, optimizer: Any, params: Params) -> Trainer:
    """Data parallelism under `pmap`, where each device needs a key of its own."""
    count = jax.device_count()
    mapped = jax.pmap(_make_step(model, optimizer, mean_over="data"), "data")

    def step(state: State, tokens: np.ndarray, key: Array) -> tuple[State, Array]:
        shards = tokens.reshape(count, -1, tokens.shape[-1])
        state, losses = mapped(state, shards, jax.random.split(key, count))
        return state, np.asarray(losses)[0]

    def fetch(state: State) -> Params:
        return jax.tree.map(lambda x: x[0], jax.device_get(state.params))

    state = State(params, optimizer.init(params))
    return Trainer(jax.tree.map(lambda x: np.stack([x] * count), state), step, fetch)


def ring(model: GPT, optimizer: Any, params: Params) -> Trainer:
    """Splits every sequence among the devices, for a model whose attention is `ring_attention`.

    It draws the dropout masks that one device would.
    """
    count = jax.device_count()
    mesh = jax.make_mesh((count,), ("ring",), (jax.sharding.AxisType.Auto,))
    by_token = jax.P(None, "ring")

    def arrange(x: Array) -> Array:
        # The rest of the model treats each token alone, so the zigzag order is never undone.
        x = jax_flash.to_zigzag(x, count)
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, by_token))

    def attention(q: Array, k: Array, v: Array, **options: Any) -> Array:
        local = functools.partial(model.attention, axis_name="ring", layout="zigzag", **options)
        return jax.shard_map(local, mesh=mesh, in_specs=by_token, out_specs=by_token)(q, k, v)

    split = dataclasses.replace(model, attention=attention, arrange=arrange)
    trainer = single(split, optimizer, params)
    return trainer._replace(state=jax.device_put(trainer.state, jax.NamedSharding(mesh, jax.P())))


MODES = {mode.__name__: mode for mode in (single, sharded, pmap, ring)}


def _make_step(model: GPT, optimizer: Any, mean_over: str | None = None) -> Callable[..., Any]:
    def step(state: State, tokens: Array, key: Array) -> tuple[State, Array]:
        loss, gradients = jax.value_and_grad(model.loss)(state.params, tokens, key)
        if mean_over:
            loss, gradients = jax.lax.pmean((loss, gradients), mean_over)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), optimizer_state), loss

    return step
