"""The dense codec: the fast codec's records, with bodies that zstd has packed."""
