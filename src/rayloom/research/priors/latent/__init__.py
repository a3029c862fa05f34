"""NeRF-VAE and ShaRF, whose networks decode a latent into changes to one `hash` field."""
