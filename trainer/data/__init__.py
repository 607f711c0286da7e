"""Inputs: from files, through the token cache, to batches."""
