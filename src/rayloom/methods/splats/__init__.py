"""3D Gaussians (Kerbl et al. 2023), started on the surfaces of a NeRF as in RadSplat (Niemeyer et al. 2024)."""
