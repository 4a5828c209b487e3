"""Builds, caches, registers and probes C++ handlers for XLA's foreign function interface."""
