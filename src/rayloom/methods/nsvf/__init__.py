"""Neural Sparse Voxel Fields (Liu et al. 2020)."""
