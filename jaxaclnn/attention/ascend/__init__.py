"""Attention on CANN's operators."""
