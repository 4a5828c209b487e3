"""The MX matmul as a Mosaic TPU kernel."""
