"""The kernels of coordinate networks, and of their tasks."""
