"""What is kept: the ring of ids, rows, the frame log and its kernels, the episode index."""
