"""Cameras, and transforms named `a_from_b`."""
