"""Kinds of file, each of which gives named arrays and runs no code."""
