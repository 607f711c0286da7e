"""From an experiment's name and flags to a job, and from a stored run back to its experiment."""
