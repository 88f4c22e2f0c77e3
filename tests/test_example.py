"""Runs the training example as a user would, on whichever backend is present."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
SMALL = "--steps 30 --batch 8 --length 48 --layers 1 --heads 2 --head-dim 32"


def run(*arguments):
    command = [sys.executable, ROOT / "examples/train_gpt.py", *SMALL.split(), *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@functools.cache
def train(options):
    """Returns the loss curves, one to a row, and all of the output."""
    finished = run(*options.split())
    assert finished.returncode == 0, finished.stderr
    rows = re.findall(r"^ *\d+-\d+ +([\d. ]+)$", finished.stdout, re.MULTILINE)
    return np.array([row.split() for row in rows], float).T, finished.stdout


def test_loss_falls_and_follows_the_reference():
    (ours, reference), output = train("--compare --sample 40")
    assert ours[-1] < 0.75 * ours[0]
    np.testing.assert_allclose(ours, reference, atol=0.01)
    assert len(output.partition("Digest")[2].split("\n", 2)[2]) == 40 + 1


def test_two_runs_give_the_same_bits():
    outputs = train("--compare --sample 40")[1], train("--sample 0")[1]
    first, second = (re.search(r"parameters: (\w{16})", output)[1] for output in outputs)
    assert first == second


def test_data_and_tensor_parallelism_match_one_device():
    (sharded,), output = train("--mode sharded --cpu-devices 4 --sample 0")
    assert "on 4 x cpu" in output
    np.testing.assert_allclose(sharded, train("--sample 0")[0][0], atol=0.01)


def test_ring_matches_one_device():
    (ring,), output = train("--mode ring --cpu-devices 2 --sample 0")
    assert "on 2 x cpu" in output
    np.testing.assert_allclose(ring, train("--sample 0")[0][0], atol=0.01)


def test_pmap_differs_from_one_device_only_by_its_dropout_masks():
    (mapped,), _ = train("--mode pmap --cpu-devices 4 --sample 0")
    np.testing.assert_allclose(mapped, train("--sample 0")[0][0], atol=0.05)


@pytest.mark.parametrize(
    "content, message", [(b"short", "too few for --length 48"), (b"\xff" * 99, "as UTF-8 text")]
)
def test_unusable_text_is_refused(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    finished = run(tmp_path / "text")
    assert finished.returncode == 2
    assert message in finished.stderr
