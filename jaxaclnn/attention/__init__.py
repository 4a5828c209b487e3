"""Packed variable-length attention."""
