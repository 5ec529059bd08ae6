"""One array for each field, as D4RL has them: in an .npz, an HDF5 file or a dict."""
