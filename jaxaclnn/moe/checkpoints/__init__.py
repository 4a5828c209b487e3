"""Readers of quantized experts as checkpoints store them. They run once, on the host, in NumPy."""
