"""A file for each method: its field, sampler, losses and schedule."""
