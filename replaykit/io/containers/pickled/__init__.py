"""Pickles of other programs, read without running any code from them."""
