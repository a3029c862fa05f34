"""What the main job never imports: a folder for each paper, with its own kernels."""
