"""Tasks from a user's file: their registry entry, and `OwnTask` for vector seeds."""
