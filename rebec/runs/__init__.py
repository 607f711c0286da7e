"""The run directory: its records and their migrations, its metrics, and which checkpoints it keeps."""
