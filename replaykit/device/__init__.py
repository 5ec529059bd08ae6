"""Sampling on a GPU. Importing this package imports neither torch nor Triton."""
