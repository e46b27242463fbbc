"""Pictures of a set: contact sheets and the 3D viewer."""
