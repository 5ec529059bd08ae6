"""The parts of the picture encoders that run as compiled kernels on a CPU."""
