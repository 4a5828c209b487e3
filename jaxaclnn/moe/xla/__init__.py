"""The grouped matmul in plain XLA."""
