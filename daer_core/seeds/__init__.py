"""Seed spaces: all that follows from the type of a task's seed."""
