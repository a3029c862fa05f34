"""PlenOctrees (Yu et al. 2021): a factorised field, tabulated in the leaves of an octree."""
