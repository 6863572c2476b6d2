"""Hierarchical scene classification: the seed is a coarse class."""
