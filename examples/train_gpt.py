"""Trains a small GPT with attention dropout on a text, then lets it write.

The same options give the same parameters, bit for bit, on one kind of device.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import hashlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt import GPT, Params
from parallel import MODES
from tqdm import trange

import jax_flash

# On a CPU, and on an accelerator.
SIZES = {
    "steps": (400, 1000),
    "batch": (16, 32),
    "length": (128, 512),
    "layers": (2, 4),
    "heads": (4, 4),
    "head_dim": (32, 64),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="UTF-8 text; Python's language reference by default")
    for name, (small, large) in SIZES.items():
        add(f"--{name.replace('_', '-')}", type=positive, help=f"{small} on a CPU, else {large}")
    add("--dropout", type=float, default=0.1, help="the attention dropout rate (0.1)")
    add("--seed", type=int, default=0)
    add("--implementation", choices=["cuda", "xla"], help="insist on one of jax_flash's backends")
    add("--compare", action="store_true", help="also train with reference_attention, and compare")
    add("--mode", choices=MODES, default="single", help="how to use several devices")
    add("--cpu-devices", type=positive, metavar="N", help="run on the CPU, split into N devices")
    add("--sample", type=int, default=300, metavar="N", help="characters to write at the end (300)")
    return parser


def configure() -> tuple[argparse.Namespace, str]:
    """Reads the command line, sets JAX up, and returns the options and the text."""
    parser = make_parser()
    options = parser.parse_args()
    # Autotuning picks matrix products by timing them, so it could change the bits between runs.
    fixed_choices = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{fixed_choices} {os.environ.get('XLA_FLAGS', '')}"
    if options.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    for name, (small, large) in SIZES.items():
        if getattr(options, name) is None:
            setattr(options, name, small if jax.default_backend() == "cpu" else large)

    try:
        text = options.file.read_text("utf-8") if options.file else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.file} as UTF-8 text: {error}")
    if len(text) <= options.length:
        parser.error(f"the text has {len(text)} characters, too few for --length {options.length}")
    if options.mode in ("sharded", "pmap") and options.batch % jax.device_count():
        parser.error(f"--batch must be a multiple of the {jax.device_count()} devices")
    if options.mode == "ring" and options.length % (2 * jax.device_count()):
        parser.error(f"--length must be a multiple of twice the {jax.device_count()} devices")
    if options.head_dim % 2:
        parser.error("--head-dim must be even")
    if not 0 <= options.dropout < 1:
        parser.error("--dropout must be at least 0 and less than 1")
    return options, text


def train(
    model: GPT, tokens: np.ndarray, options: argparse.Namespace, label: str
) -> tuple[Params, np.ndarray]:
    """Returns the parameters, and the loss at each step."""
    init_key, dropout_key = jax.random.split(jax.random.key(options.seed))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, options.steps // 10, options.steps, 3e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))
    state, step, fetch = MODES[options.mode](model, optimizer, jax.jit(model.init)(init_key))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    rng, losses = np.random.default_rng(options.seed), []
    for i in (progress := trange(options.steps, desc=label, mininterval=0.5)):
        batch = windows[rng.integers(len(windows), size=options.batch)]
        state, loss = step(state, batch, jax.random.fold_in(dropout_key, i))
        losses.append(float(loss))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return fetch(state), np.array(losses)


def print_curves(curves: dict[str, np.ndarray], steps: int) -> None:
    print(f"\n{'steps':>11}", *(f"{name:>10}" for name in curves))
    for span in np.array_split(np.arange(steps), min(10, steps)):
        means = (f"{losses[span].mean():10.4f}" for losses in curves.values())
        print(f"{f'{span[0] + 1}-{span[-1] + 1}':>11}", *means)


def main() -> None:
    options, text = configure()
    code_points, tokens = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    tokens = tokens.astype(np.int32)
    model = GPT(
        vocabulary=len(code_points),
        layers=options.layers,
        heads=options.heads,
        head_dim=options.head_dim,
        dropout_rate=options.dropout,
        attention=functools.partial(jax_flash.attention, implementation=options.implementation),
        attention_dtype=jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16,
    )
    count = 1 if options.mode == "single" else jax.device_count()
    print(f"Training on {len(text):,} characters, on {count} x {jax.devices()[0].device_kind}")

    is_ring = options.mode == "ring"
    in_ring = functools.partial(jax_flash.ring_attention, implementation=options.implementation)
    trained = dataclasses.replace(model, attention=in_ring) if is_ring else model
    params, losses = train(trained, tokens, options, "jax_flash")
    curves = {"jax_flash": losses}
    if options.compare:
        reference = dataclasses.replace(model, attention=jax_flash.reference_attention)
        # The reference has no ring, so it sees whole sequences on one device.
        options.mode = "single" if is_ring else options.mode
        _, curves["reference"] = train(reference, tokens, options, "reference")
    print_curves(curves, options.steps)
    if options.compare:
        print(f"Largest difference at any step: {abs(losses - curves['reference']).max():.2g}")
    digest = hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(params)))
    print(f"Digest of the parameters: {digest.hexdigest()[:16]}")

    if options.sample > 0:
        sample = jax.jit(functools.partial(model.sample, count=options.sample))
        written = sample(params, tokens[: options.length], jax.random.key(options.seed))
        print("\n" + "".join(map(chr, code_points[np.asarray(written)])))


if __name__ == "__main__":
    main()
