"""Training Gaussians: a short NeRF, seeds on its surfaces, and then steps on whole photos."""
