"""Attention in plain XLA."""
