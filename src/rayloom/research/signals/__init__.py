"""Coordinate networks for pictures, shapes and scans: fitting them, and their neural tangent kernel."""
