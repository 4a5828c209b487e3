"""MXFP8: 8-bit floats that share a power-of-two scale in blocks of 32."""
