"""Metrics, and comparisons of methods with bootstrap intervals."""
