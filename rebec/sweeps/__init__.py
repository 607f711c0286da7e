"""Searches over knobs: which trials to run, training each, and ranking them."""
