"""The arithmetic whose best form depends on the hardware: matmuls, norms, attention and the loss."""
