"""Starting a job on Slurm, on Kubernetes or on this machine, and joining its processes."""
