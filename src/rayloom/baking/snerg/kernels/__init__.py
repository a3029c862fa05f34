"""The kernels of SNeRG."""
