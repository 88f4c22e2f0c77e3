"""Who is timed, and which workloads each of them can do."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable

from benchmarks.workloads import PASSES, Workload


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    # `function` is in the module benchmarks.<framework>_peers.
    framework: str
    function: str
    # The names in `Workload.features` that it supports.
    features: str
    accepts: Callable[[Workload], bool] = lambda w: True
    package: str | None = None
    passes: tuple[str, ...] = PASSES
    # Its workloads are dealt among this many processes, to compile in parallel.
    processes: int = 1
    environment: dict[str, str] = dataclasses.field(default_factory=dict)

    def can_run(self, w: Workload) -> bool:
        return w.features <= set(self.features.split()) and self.accepts(w)

    def passes_of(self, w: Workload) -> list[str]:
        return [name for name in self.passes if name in w.passes]

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package or self.framework) is not None


_MODS = "value_dim window prefix median_document softcap alibi t5 pair float32"
_CUDNN = "query_length value_dim prefix alibi dropout decoding"

OURS = Peer(
    "jax_flash",
    "jax",
    "ours",
    f"{_MODS} dropout gated decoding ragged page_size fp8 sm80 query_length",
)

PEERS = [
    Peer(
        "cudnn",
        "jax",
        "cudnn",
        f"{_CUDNN} window median_document t5 pair ragged",
    ),
    # The published wheel holds one head dim.
    Peer(
        "fa3",
        "jax",
        "fa3",
        "window median_document decoding",
        lambda w: w.dim == 128,
        "flash_attn3_jax",
    ),
    Peer(
        "xla",
        "jax",
        "unfused",
        f"{_MODS} dropout",
        accepts=lambda w: w.batch * w.heads * w.length**2 <= 2**31,
        # Hands its tens of gigabytes back to the other peers.
        environment={"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
    ),
    Peer("then-gate", "jax", "ours_then_gate", "gated", accepts=lambda w: w.gated),
    Peer(
        "torch-fa3",
        "torch",
        "fa3",
        "value_dim median_document softcap decoding ragged",
        package="fa3_fwd_interface",
        passes=("forward",),
    ),
    Peer("torch-fa2", "torch", "fa2", "dropout decoding sm80"),
    Peer("torch-cudnn", "torch", "cudnn", _CUDNN, processes=2),
    Peer("flex", "torch", "flex", f"{_MODS} decoding", processes=12),
]
