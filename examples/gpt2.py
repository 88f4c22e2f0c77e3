"""Continues a text with GPT-2's published weights, through jax_flash and a KV cache."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax import Array

import jax_flash

DEFAULT_MODEL = "openai-community/gpt2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
# Settings of other models in the family that this code does not follow.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Weights = dict[str, Array]
# A layer's keys and values, each (batch, capacity, heads, head dim).
Cache = tuple[Array, Array]
# Takes the new tokens' q, the cache's k and v, and the first new token's position.
Attend = Callable[[Array, Array, Array, Array], Array]


def flash(q: Array, k: Array, v: Array, start: Array, implementation: str | None = None) -> Array:
    # Causality hides the cache's unfilled end, so the work follows the text and not the capacity.
    return jax_flash.attention(
        q, k, v, is_causal=True, q_offset=start, implementation=implementation
    )


@dataclasses.dataclass(frozen=True)
class GPT2:
    config: dict[str, Any]
    # The embeddings and the last norm.
    outer: Weights
    layers: list[Weights]
    attend: Attend = flash

    @classmethod
    def load(cls, folder: Path) -> GPT2:
        config = json.loads((folder / "config.json").read_text())
        for name, value in ASSUMED.items():
            if config.get(name, value) != value:
                raise ValueError(f"This example needs {name} = {value}, not {config[name]}.")
        outer: Weights = {}
        layers: list[Weights] = [{} for _ in range(config["n_layer"])]
        for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
            match name.removeprefix("transformer.").split(".", 2):
                case ["h", _, "attn.bias" | "attn.masked_bias"]:
                    pass  # The causal mask, stored as if it were a weight.
                case ["h", index, rest]:
                    layers[int(index)][rest] = jnp.asarray(array, jnp.float32)
                case parts:
                    outer[".".join(parts)] = jnp.asarray(array, jnp.float32)
        return cls(config, outer, layers)

    def empty_caches(self, batch: int, capacity: int) -> list[Cache]:
        heads = self.config["n_head"]
        shape = batch, capacity, heads, self.config["n_embd"] // heads
        return [(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in self.layers]

    def extend(
        self, caches: list[Cache], tokens: np.ndarray, start: int
    ) -> tuple[Array, list[Cache]]:
        """Appends (batch, T) tokens to texts that are `start` long. Returns their logits."""
        epsilon = self.config["layer_norm_epsilon"]
        x, updated = embed(self.outer, tokens, start), []
        # All layers share one compiled function.
        for weights, cache in zip(self.layers, caches, strict=True):
            x, cache = block(weights, cache, x, start, epsilon, self.attend)
            updated.append(cache)
        return unembed(self.outer, x, epsilon), updated


def linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(weights: Weights, name: str, x: Array, epsilon: float) -> Array:
    standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


@jax.jit
def embed(weights: Weights, tokens: Array, start: Array) -> Array:
    positions = start + jnp.arange(tokens.shape[1])
    return weights["wte.weight"][tokens] + weights["wpe.weight"][positions]


@functools.partial(jax.jit, static_argnames="attend", donate_argnames="cache")
def block(
    weights: Weights, cache: Cache, x: Array, start: Array, epsilon: float, attend: Attend
) -> tuple[Array, Cache]:
    keys, values = cache
    qkv = linear(weights, "attn.c_attn", norm(weights, "ln_1", x, epsilon))
    q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, *keys.shape[2:]), axis=2)
    keys = jax.lax.dynamic_update_slice_in_dim(keys, k, start, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(values, v, start, axis=1)
    x += linear(weights, "attn.c_proj", attend(q, keys, values, start).reshape(x.shape))
    hidden = jax.nn.gelu(linear(weights, "mlp.c_fc", norm(weights, "ln_2", x, epsilon)))
    return x + linear(weights, "mlp.c_proj", hidden), (keys, values)


@jax.jit
def unembed(weights: Weights, x: Array, epsilon: float) -> Array:
    return jnp.einsum("btd,vd->btv", norm(weights, "ln_f", x, epsilon), weights["wte.weight"])


def generate(
    model: GPT2, prompt: Sequence[int], count: int, temperature: float = 0.0, seed: int = 0
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each new token with the logits that it was drawn from."""
    random = np.random.default_rng(seed)
    caches = model.empty_caches(1, len(prompt) + count)
    # The first step takes the whole prompt, and each later one a single token.
    tokens, start = list(prompt), 0
    for _ in range(count):
        all_logits, caches = model.extend(caches, np.array([tokens], np.int32), start)
        logits = np.asarray(all_logits)[0, -1]
        token = int(np.argmax(logits + temperature * random.gumbel(size=logits.shape)))
        yield token, logits
        tokens, start = [token], start + len(tokens)


def fetch(name: str, local_files_only: bool = False) -> Path:
    """The folder of a model, which is downloaded from Hugging Face unless `name` is a folder."""
    if Path(name).is_dir():
        return Path(name)
    paths = [
        huggingface_hub.hf_hub_download(name, file, local_files_only=local_files_only)
        for file in FILES
    ]
    return Path(paths[-1]).parent


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="The fastest way to learn a language is", help="the text")
    add("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder (%(default)s)")
    add("--tokens", type=int, default=60, help="the most tokens to add (%(default)s)")
    add("--temperature", type=float, default=0.7, help="0 takes the likeliest token (%(default)s)")
    add("--seed", type=int, default=0)
    add("--implementation", choices=["cuda", "xla"], help="insist on one of jax_flash's backends")
    options = parser.parse_args(arguments)
    if options.tokens < 1 or not options.temperature >= 0:
        parser.error("--tokens must be positive, and --temperature cannot be negative")

    try:
        folder = fetch(options.model)
        model = GPT2.load(folder)
        tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    attend = functools.partial(flash, implementation=options.implementation)
    model = dataclasses.replace(model, attend=attend)
    prompt = tokenizer.encode(options.prompt).ids or [model.config["bos_token_id"]]
    if len(prompt) + options.tokens > (limit := model.config["n_positions"]):
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens exceed the model's {limit}")

    print(options.prompt, end="", flush=True)
    # A character may span several tokens.
    stream, times = tokenizer.decode_stream(), []
    for token, _ in generate(model, prompt, options.tokens, options.temperature, options.seed):
        times.append(time.perf_counter())
        if token == model.config["eos_token_id"]:
            break
        print(stream.step(token) or "", end="", flush=True)
    print()
    # The first two steps compile.
    if len(times) > 2:
        print(f"{1 / np.diff(times[1:]).mean():.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
