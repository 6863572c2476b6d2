"""What a workspace keeps on disk: artifacts, which can be computed again, and records."""
