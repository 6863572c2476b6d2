"""What the commands that need a workspace do."""
