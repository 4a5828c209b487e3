"""Attention's kernels for Hopper GPUs. Only `tiles` is loaded with the library."""
