"""From a model to a textured mesh: render it, fuse the depths, simplify, lay out charts and fit a texture."""
