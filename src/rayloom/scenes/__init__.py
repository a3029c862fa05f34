"""The `Scene` value, reading and writing it, finding its bounds, and generated scenes."""
