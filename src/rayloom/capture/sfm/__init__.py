"""Structure from motion, for the child process: features, pairs, matches, mapping. Imports neither torch nor numba."""
