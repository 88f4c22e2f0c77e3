"""Trains a small GPT briefly, then continues several prompts at once from a paged KV cache.

It ends by comparing the logits of every step with those of one pass over each whole text.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gpt import GPT, Params
from jax import Array
from train_gpt import positive, train

import jax_flash

# The key pages and the value pages of each layer.
Cache = list[tuple[Array, Array]]

PROMPTS = ["The value of", "A class definition is an executable statement that"]
# The model sees as far back as it did in training.
CONTEXT = 128
TEMPERATURE = 0.7


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, help="texts to continue")
    add("--tokens", type=positive, default=200, help="characters to add to each (200)")
    add("--steps", type=positive, default=300, help="steps of training (300)")
    add("--page-size", type=positive, default=16, help="tokens in a page of the cache (16)")
    add("--fp8", action="store_true", help="keep the cache in float8_e4m3fn")
    add("--seed", type=int, default=0)
    add("--implementation", choices=["cuda", "xla"], help="insist on one of jax_flash's backends")
    parser.set_defaults(mode="single", batch=16, length=CONTEXT)
    return parser


@functools.partial(jax.jit, static_argnames=("model", "implementation"), donate_argnames="cache")
def extend(
    model: GPT,
    params: Params,
    cache: Cache,
    tokens: Array,
    counts: Array,
    starts: Array,
    page_table: Array,
    implementation: str | None,
) -> tuple[Array, Cache]:
    """Appends the first `counts` of each row of `tokens` to texts that are `starts` long."""
    steps = jnp.arange(tokens.shape[1])
    # Padding gets a position that `write_pages` drops.
    positions = jnp.where(steps < counts[:, None], starts[:, None] + steps, -1)
    updated: Cache = []

    def attend_with_next_layer(q: Array, k: Array, v: Array, **_: Any) -> Array:
        key_pages, value_pages = cache[len(updated)]
        key_pages = jax_flash.write_pages(key_pages, k, page_table, positions)
        value_pages = jax_flash.write_pages(value_pages, v, page_table, positions)
        updated.append((key_pages, value_pages))
        return jax_flash.paged_attention(
            q,
            key_pages,
            value_pages,
            page_table,
            starts + counts,
            query_seq_lengths=counts,
            local_window_size=CONTEXT - 1,
            implementation=implementation,
        )

    cached = dataclasses.replace(model, attention=attend_with_next_layer)
    return cached.logits(params, tokens, positions=positions), updated


def generate(
    model: GPT, params: Params, prompts: list[list[int]], options: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the prompts and their continuations, and the logits behind each new token."""
    rows, counts = np.arange(len(prompts)), np.array([len(prompt) for prompt in prompts])
    texts = np.zeros((len(prompts), counts.max() + options.tokens), np.int32)
    for row, prompt in zip(texts, prompts, strict=True):
        row[: len(prompt)] = prompt

    # A server would hand out pages as the texts grow. Any page may serve any place.
    pages = len(prompts) * -(-texts.shape[1] // options.page_size)
    page_table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(len(prompts), -1))
    shape = pages, options.page_size, model.heads, model.head_dim
    dtype = jnp.float8_e4m3fn if options.fp8 else model.attention_dtype
    cache = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(model.layers)]

    # The first step takes the whole prompts, and each later one a single token.
    tokens, starts, history = texts[:, : counts.max()].copy(), np.zeros_like(counts), []
    for key in jax.random.split(jax.random.key(options.seed), options.tokens):
        logits, cache = extend(
            model, params, cache, tokens, counts, starts, page_table, options.implementation
        )
        history.append(np.asarray(logits)[rows, counts - 1])
        tokens = np.asarray(jax.random.categorical(key, history[-1] / TEMPERATURE))[:, None]
        starts, counts = starts + counts, np.ones_like(counts)
        texts[rows, starts] = tokens[:, 0]
    return texts, np.stack(history, axis=1)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    corpus = "".join(topics.values())
    alphabet = sorted(set(corpus))
    token_of = {character: token for token, character in enumerate(alphabet)}
    for prompt in options.prompts:
        if not prompt or not token_of.keys() >= set(prompt):
            parser.error(f"{prompt!r} is empty, or has a character that the training text lacks")

    attention = functools.partial(
        jax_flash.attention, local_window_size=CONTEXT - 1, implementation=options.implementation
    )
    model = GPT(
        vocabulary=len(alphabet),
        layers=2,
        heads=4,
        head_dim=32,
        dropout_rate=0.0,
        attention=attention,
        attention_dtype=jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16,
    )
    params, _ = train(model, np.array([token_of[c] for c in corpus], np.int32), options, "training")

    prompts = [[token_of[c] for c in prompt] for prompt in options.prompts]
    texts, logits = generate(model, params, prompts, options)
    at_once = np.asarray(jax.jit(model.logits)(params, texts))
    differences = []
    for prompt, text, stepwise, whole in zip(prompts, texts, logits, at_once, strict=True):
        end = len(prompt) + options.tokens
        print("".join(alphabet[token] for token in text[:end]), end="\n\n")
        differences.append(abs(stepwise - whole[len(prompt) - 1 : end - 1]).max())
    print(f"Logits reach {abs(logits).max():.3g}.", end=" ")
    print(f"Largest difference from one full pass: {np.max(differences):.2g}")


if __name__ == "__main__":
    main()
