"""What the operators' CPU kernels share: in Python their loading, and in C++ their groundwork."""
