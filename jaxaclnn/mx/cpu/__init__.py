"""The MX matmul in C++ on the CPU."""
