"""The kernels of KiloNeRF."""
