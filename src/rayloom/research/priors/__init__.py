"""What is learnt of a class, so that an instance needs few steps or few views: learned starts, NeRF-VAE and ShaRF."""
