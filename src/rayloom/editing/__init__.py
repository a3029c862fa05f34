"""From models to another model: cropped, moved, scaled and combined."""
