"""The HTML page that compares runs, and the graph of a config."""
