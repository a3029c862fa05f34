"""Numba code: device functions, and the CPU kernels composed from them."""
