"""Tries the attention kernels on the user's own accelerator, and chooses one for each kind of attention layer."""
