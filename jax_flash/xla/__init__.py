"""The XLA backend: blockwise attention in plain JAX, in linear memory, for any platform."""

from jax_flash.xla.backward_pass import backward
from jax_flash.xla.forward_pass import forward
from jax_flash.xla.tiling import ACCELERATOR, CPU, Schedule

__all__ = ["ACCELERATOR", "CPU", "Schedule", "backward", "forward"]
