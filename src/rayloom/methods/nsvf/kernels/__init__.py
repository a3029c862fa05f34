"""The kernels of NSVF."""
