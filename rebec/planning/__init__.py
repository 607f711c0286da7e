"""The planner, which finds the best mesh from shapes alone, and the check that meshes give the same run."""
