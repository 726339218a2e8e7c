"""The fused engine: Numba kernels for a CPU. deepseek.py is model.py made fast, and the place to start."""
