"""What the kernels for Hopper and for other GPUs share: all but their loads and products."""
