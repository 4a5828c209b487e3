"""Attention's kernels for TPUs. Only `tiles` is loaded with the library."""
