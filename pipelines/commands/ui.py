"""The Dagster UI and its daemon, on loopback."""

import os
import signal
import sys
from typing import NoReturn

from pipelines.execution.instance import get_dagster_home, open_instance, report_stored_assets
from pipelines.inbox.listing import survey_workspace
from pipelines.versioning.setup import create_environment
from pipelines.workspace.base import Workspace


def serve_ui(workspace: Workspace, port: int) -> NoReturn:
    """Become Dagster's process, so that a signal meant for daer stops the servers."""
    with open_instance(workspace) as instance:
        survey = survey_workspace(workspace, workspace.select_available())
        report_stored_assets(workspace, instance, survey.fresh, survey.diffs)
    workspace.save_caches()
    os.chdir(workspace.root)
    environment = create_environment(DAGSTER_HOME=str(get_dagster_home(workspace)))
    options = ["--workspace", "workspace.yaml", "--host", "127.0.0.1", "--port", str(port)]
    # A shell starts background jobs with SIGINT ignored, and Dagster then ignores SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, "-m", "dagster", "dev", *options], environment)
