"""What the black-box tests share: calls with random inputs, their right results, and comparison."""

from harness.calls import Call, bfloat16, check, float16, float32, normal, random_call, run
from harness.compare import Expected, assert_close, assert_same_bits
from harness.oracle import expect

__all__ = [
    "Call",
    "Expected",
    "assert_close",
    "assert_same_bits",
    "bfloat16",
    "check",
    "expect",
    "float16",
    "float32",
    "normal",
    "random_call",
    "run",
]
