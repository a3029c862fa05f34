"""What is learnt of a class, so that a new member needs few steps or few views: learned starts, NeRF-VAE and ShaRF."""
