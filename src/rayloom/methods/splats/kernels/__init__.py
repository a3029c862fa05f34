"""The rasteriser, in the order of a step: `projection`, `binning`, `blending` or `learning`, and `descent`."""
