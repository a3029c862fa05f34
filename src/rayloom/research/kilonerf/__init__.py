"""KiloNeRF (Reiser et al. 2021): thousands of tiny networks, distilled from a teacher."""
