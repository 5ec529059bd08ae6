"""Bit-exact, compressed, fast experience replay for Gymnasium."""
