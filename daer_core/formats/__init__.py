"""Readers and writers of the files that users and their tools exchange with daer."""
