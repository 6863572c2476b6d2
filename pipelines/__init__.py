"""What runs the assets: the store, Dagster's resources, DVC and the command line."""

import importlib
import os
import sys
import time

# Code that changes after this moment may differ from the code that this process has loaded.
STARTED_NS = time.time_ns()

# Dagster puts the workspace first on the path, where a user's assets.py would shadow daer's.
sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
importlib.import_module("assets")
del sys.path[0]
