"""The parts of attention's formula, each written once in Python for all back ends."""
