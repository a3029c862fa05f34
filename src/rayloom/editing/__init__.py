"""From models to another model: cut, cropped, moved, scaled and combined."""
