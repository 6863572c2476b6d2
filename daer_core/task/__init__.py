"""The task contract. This package imports no concrete task."""
