"""GPT-2 generates through jax_flash and a cache what it computes in one pass on jax.nn."""

import dataclasses
import functools
import json

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from harness.layers import assert_matches, draw

from examples import gpt2

# "One, two, three, four,"
PROMPT = [3198, 11, 734, 11, 1115, 11, 1440, 11]


@pytest.fixture(scope="module")
def published():
    try:
        return gpt2.fetch(gpt2.DEFAULT_MODEL, local_files_only=True)
    except OSError:
        pass
    try:
        # One short try to connect, since a download retries for a long time with no network.
        url = huggingface_hub.hf_hub_url(gpt2.DEFAULT_MODEL, "config.json")
        huggingface_hub.get_session().head(url, timeout=(3, 300))
    except Exception as error:  # Its class depends on the HTTP library that the hub's version uses.
        pytest.skip(f"Hugging Face cannot be reached for {gpt2.DEFAULT_MODEL}: {error!r}")
    try:
        return gpt2.fetch(gpt2.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"{gpt2.DEFAULT_MODEL} cannot be fetched: {error}")


def on_jax_nn(q, k, v, start):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def assert_steps_match_one_pass(model, prompt, count):
    tokens, logits = zip(*gpt2.generate(model, prompt, count), strict=True)
    text = np.array([[*prompt, *tokens]], np.int32)
    stock = dataclasses.replace(model, attend=on_jax_nn)
    at_once, _ = stock.extend(stock.empty_caches(*text.shape), text, 0)
    assert_matches(np.stack(logits), np.asarray(at_once)[0, len(prompt) - 1 : -1])


def test_the_published_model_matches_jax_nn_and_can_count(published, capsys):
    assert_steps_match_one_pass(gpt2.GPT2.load(published), PROMPT, 4)
    gpt2.main(["One, two, three, four,", f"--model={published}", "--tokens=4", "--temperature=0"])
    assert capsys.readouterr().out == "One, two, three, four, five, six,\n"


@pytest.mark.gpu
def test_a_random_model_matches_jax_nn_on_the_kernels(tmp_path, backend):
    """Needs no network."""
    width, weights = 128, {}
    for layer in range(2):
        for name, shape in {
            "ln_1": [width],
            "ln_2": [width],
            "attn.c_attn": [width, 3 * width],
            "attn.c_proj": [width, width],
            "mlp.c_fc": [width, 4 * width],
            "mlp.c_proj": [4 * width, width],
        }.items():
            scale = shape[0] ** -0.5 if len(shape) == 2 else 1
            weights[f"h.{layer}.{name}.weight"] = draw(*shape, seed=len(weights)) * scale
            weights[f"h.{layer}.{name}.bias"] = draw(shape[-1], seed=len(weights)) / 8
    weights |= {"wte.weight": draw(50, width), "wpe.weight": draw(64, width)}
    weights |= {"ln_f.weight": draw(width), "ln_f.bias": draw(width, seed=1)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = {"n_layer": 2, "n_head": 2, "n_embd": width, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = gpt2.GPT2.load(gpt2.fetch(str(tmp_path)))
    attend = functools.partial(gpt2.flash, implementation=backend)
    assert_steps_match_one_pass(dataclasses.replace(model, attend=attend), range(9), 12)


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SystemExit, match="needs model_type = gpt2, not bert"):
        gpt2.main([f"--model={tmp_path}"])
