"""The MX matmul on other NVIDIA GPUs than Hopper: one dot of XLA's."""
