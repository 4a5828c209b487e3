"""The grouped matmul in C++ on the CPU."""
