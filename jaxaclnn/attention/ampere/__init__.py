"""Attention on any NVIDIA GPU since sm_80, by `mma` and `cp.async`."""
