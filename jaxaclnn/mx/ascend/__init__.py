"""The MX matmul on CANN's operator."""
