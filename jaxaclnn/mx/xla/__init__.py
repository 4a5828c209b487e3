"""The MX matmul in plain XLA."""
