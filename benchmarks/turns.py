"""Lets many processes compile and check at once, while one at a time uses the GPU."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def add_lock_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lock",
        type=Path,
        default=platformdirs.user_cache_path("jax_flash_benchmarks", ensure_exists=True) / "lock",
        metavar="FILE",
        help="held with flock during each timing; other programs can take it too",
    )


@contextlib.contextmanager
def turn(lock: Path) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
