"""Installing on a node, and reporting on it."""
