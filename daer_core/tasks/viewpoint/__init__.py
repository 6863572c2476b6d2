"""Keypoint-conditioned viewpoint estimation: the seed is a click."""
