"""Dagster's resources, IO manager, instance and sensor."""
