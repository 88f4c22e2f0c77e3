"""Makes the backends differentiable, batchable and shardable."""

from jax_flash.core.attention import attend
from jax_flash.core.reverse_mode import checkpoint_policy

__all__ = ["attend", "checkpoint_policy"]
