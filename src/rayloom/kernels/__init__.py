"""Numba code: device functions, and the kernels composed from them. `d_x` is the gradient of the loss by x."""
