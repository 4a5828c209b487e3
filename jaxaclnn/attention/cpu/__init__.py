"""Attention in C++ on the CPU."""
