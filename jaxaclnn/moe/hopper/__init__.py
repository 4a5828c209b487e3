"""The grouped matmul's Mosaic GPU kernels, for Hopper."""
