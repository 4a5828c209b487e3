"""Runs the PTX of the `pallas_ampere` kernels on numbers, after NVIDIA's description of it.

Pallas' interpreter takes a plain copy and a plain dot in their place, so only this checks the
addresses, the swizzles and the order of registers that a GPU would get. It stops before `ptxas`.
"""
