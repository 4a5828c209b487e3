"""The grouped matmul's Mosaic TPU kernel."""
