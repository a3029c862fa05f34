"""Showing a model in a browser: the static page and the live viewer."""
