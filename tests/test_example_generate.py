"""Runs the decoding example as a user would, on whichever backend is present."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax

EXAMPLE = Path(__file__).parents[1] / "examples/generate.py"


def test_token_by_token_logits_match_one_full_pass():
    # The texts outgrow the model's window.
    arguments = ["if", "The value of", *"--steps 12 --tokens 150 --page-size 5".split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, EXAMPLE, *arguments], env=environment, text=True
    )
    pattern = r"if.{150}\n\nThe value of.{150}\n\nLogits reach (\S+)\. .*pass: (\S+)\n"
    largest, difference = map(float, re.fullmatch(pattern, output, re.DOTALL).groups())
    # A GPU attends in bfloat16.
    assert difference < largest * (1e-5 if jax.default_backend() == "cpu" else 2**-7)
