"""The workspace's own Dagster instance, which every way of running shares."""

import re
from collections.abc import Mapping
from pathlib import Path

import dagster as dg

from assets.scope import INBOX
from daer_core.errors import DaerError
from pipelines.execution.io_manager import describe_results
from pipelines.execution.runtime import compute_data_version
from pipelines.inbox.listing import InboxDiff
from pipelines.store.artifacts import Manifest, StepKey
from pipelines.store.files import hash_json, hold_lock, write_atomically
from pipelines.workspace import freshness
from pipelines.workspace.base import Workspace

_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager
"""
# The event tags from which Dagster tells whether an asset is stale.
_CODE_VERSION, _DATA_VERSION = "dagster/code_version", "dagster/data_version"
_INPUT_VERSION, _INPUT_EVENT = "dagster/input_data_version/", "dagster/input_event_pointer/"


def get_dagster_home(workspace: Workspace) -> Path:
    return workspace.local / "dagster"


def open_instance(workspace: Workspace) -> dg.DagsterInstance:
    directory = get_dagster_home(workspace)
    # Two first runs at once would both create the databases.
    with hold_lock(workspace.locks, "dagster", "opening Dagster's history"):
        directory.mkdir(exist_ok=True)
        if not (path := directory / "dagster.yaml").exists():
            write_atomically(path, _SETTINGS.encode())
        try:
            return dg.DagsterInstance.from_config(str(directory))
        except Exception as error:  # Dagster passes on what YAML and the database's driver raise
            raise DaerError(
                f"{path}: Dagster's history cannot be opened: {_describe_error(error)}"
            ) from None


def _describe_error(error: Exception) -> str:
    if isinstance(error, dg.DagsterInvalidConfigError):
        # Each message goes on to print the whole schema, or a stack trace.
        causes = (re.split(" Expected: |Stack Trace:", item.message)[0] for item in error.errors)
        return "; ".join(cause.strip().rpartition("Error: ")[2] for cause in causes)
    if isinstance(error, ImportError) and error.name == "psycopg":
        # SQLAlchemy 2.1 defaults to psycopg 3, while dagster-postgres installs psycopg2.
        return "start the URL with postgresql+psycopg2://, which names the installed driver"
    if "dagster_postgres" in str(error):
        return "PostgreSQL needs daer's extra `cluster`; install daer[cluster]"
    return str(error.__cause__ or error).strip()


def report_stored_assets(
    workspace: Workspace,
    instance: dg.DagsterInstance,
    fresh: Mapping[StepKey, Manifest],
    diffs: Mapping[StepKey, InboxDiff],
) -> None:
    """Bring Dagster's history up to date with the sources, and with the `fresh` results.

    Results that DVC pulled or checked out have no event until this reports one.
    """
    digests = _hash_sources(workspace, diffs)
    events = instance.get_latest_materialization_events(
        [*digests, *(a.key for a in workspace.assets)]
    )

    def is_reported(key: dg.AssetKey, tags: Mapping[str, str]) -> bool:
        latest = event.asset_materialization if (event := events.get(key)) else None
        return latest is not None and tags.items() <= (latest.tags or {}).items()

    versions = {key: hash_json(files)[:12] for key, files in digests.items()}
    for source, version in versions.items():
        # Dagster takes an external asset's version from its materializations alone.
        if not is_reported(source, tags := {_DATA_VERSION: version}):
            counts = {"files": len(digests[source])}
            instance.report_runless_asset_event(
                dg.AssetMaterialization(source, metadata=counts, tags=tags)
            )
    code_versions = freshness.compute_code_versions(workspace)
    for asset in workspace.assets:
        keys = [key for key, step in workspace.steps.items() if step.asset is asset]
        if not all(key in fresh for key in keys):
            continue
        versions[asset.key] = compute_data_version([fresh[key].fingerprint for key in keys])
        inputs = {key.to_user_string(): versions[key] for key in asset.dependency_keys}
        tags = {_CODE_VERSION: code_versions[asset.key], _DATA_VERSION: versions[asset.key]}
        tags |= {_INPUT_VERSION + name: version for name, version in inputs.items()}
        if not is_reported(asset.key, tags):
            metadata = describe_results(workspace, {key: fresh[key] for key in keys}, True)
            tags |= {_INPUT_EVENT + name: "NULL" for name in inputs}
            instance.report_runless_asset_event(
                dg.AssetMaterialization(asset.key, "Found in the store.", metadata, tags=tags)
            )


def _hash_sources(
    workspace: Workspace, diffs: Mapping[StepKey, InboxDiff]
) -> dict[dg.AssetKey, dict[str, str]]:
    digests = {
        dg.AssetKey([key.task, INBOX]): {f.name: f.digest for f in diff.to_plan + diff.unchanged}
        for key, diff in diffs.items()
    }
    for key in workspace.select_available():
        for source in workspace.list_sources(workspace.steps[key]):
            files = workspace.read_source(key.task, source).digests
            digests[dg.AssetKey([key.task, source.name])] = dict(files)
    return digests
