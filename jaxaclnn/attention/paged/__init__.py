"""Attention over a cache of pages, and writing to it."""
