"""The MX matmul as a Mosaic GPU kernel for Hopper."""
