"""The Dagster assets. `graph.py` lists them, and each other module defines a few stages.

Loading them imports neither torch nor pandas, so a step imports those when it computes.
"""
