"""Minari datasets, which keep each episode apart."""
