"""The `Scene` value, a reader per layout, and a generated scene."""
