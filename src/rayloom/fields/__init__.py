"""Encodings and small networks, as PyTorch modules."""
