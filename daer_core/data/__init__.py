"""Data sets, photos, and the ids and hashes that follow from their content."""
