"""A model bound to a mesh: the records of its weights, their initial values, checkpoints, imports and exports."""
