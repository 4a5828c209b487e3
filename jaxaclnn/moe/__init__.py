"""Grouped matmuls and the routing around them."""
