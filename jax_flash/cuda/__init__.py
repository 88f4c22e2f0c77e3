"""The CUDA backend: plans a call, specialises the kernels for it, and launches them."""
