"""Errors, progress, atomic writes, threads and compilation: what every other package stands on."""
