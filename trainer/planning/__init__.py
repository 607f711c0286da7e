"""Plans a run from abstract shapes: what a step asks for, what that costs on a mesh, and which mesh is best."""
