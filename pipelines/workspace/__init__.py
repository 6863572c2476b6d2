"""A workspace, the steps of its asset graph, and what makes their results stale."""
