"""The fused kernels of `hash`."""
