"""The grouped matmul on CANN's operator."""
