"""What every other package builds on: errors, configs, storage, the terminal, processes, devices and the mesh."""
