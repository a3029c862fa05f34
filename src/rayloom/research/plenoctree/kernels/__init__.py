"""The kernels of PlenOctree, which FastNeRF shares."""
