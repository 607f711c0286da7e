"""The arithmetic whose speed depends on the hardware: matrix products, attention and the loss."""
