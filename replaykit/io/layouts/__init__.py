"""The ways in which other programs lay out episodes in named arrays.

A layout is two functions: `fits` tells it from its names, and `read` yields its episodes. To add
one, write them and list them in `choose.py`. It need not compare flags with observations, which
the reader does for all.
"""
