"""Bringing a workspace up to date. With nothing to do, neither torch nor pandas is imported."""

import logging
from collections.abc import Collection, Sequence
from functools import partial

import dagster as dg

from assets.resources import RunSummary
from daer_core.errors import format_truncated_list
from pipelines.definitions import JOB, build_definitions
from pipelines.execution.instance import open_instance, report_stored_assets
from pipelines.execution.pool import manage_pool_slots
from pipelines.inbox.listing import Survey, list_ignored_files, resolve_batch_name, survey_workspace
from pipelines.store.artifacts import StepKey
from pipelines.store.files import TEMPORARY_SUFFIX, hold_lock, remove_orphans
from pipelines.versioning.dvc_lock import commit_stages
from pipelines.versioning.setup import prepare_workspace
from pipelines.workspace.base import LOCAL, Workspace

logger = logging.getLogger("daer.steps")


def run_pipeline(
    workspace: Workspace,
    stages: Sequence[str] = (),
    replan: Collection[str] = (),
    broker: str | None = None,
) -> RunSummary:
    """Materialize the stale assets through Dagster, so that the UI shows the run.

    Args:
        workspace: The workspace.
        stages: The tasks or stages to update, with all that they read; by default all.
        replan: The names of batches to plan anew.
        broker: The URL of the cluster's Redis, if its workers are to compute.
    """
    store, keys = workspace.store, workspace.select_steps(stages)
    try:
        prepare_workspace(workspace)
        store.remove_orphans(workspace.steps)
        for directory in ("", f"{LOCAL}/", f"{LOCAL}/*/", "reports/**/"):
            remove_orphans(workspace.root.glob(f"{directory}.*.*{TEMPORARY_SUFFIX}"))
        tasks = [key.task for key in keys if workspace.steps[key].reads_inbox]
        batches = [resolve_batch_name(workspace, name, tasks) for name in replan]
        survey = survey_workspace(workspace, keys, ["/".join(batch) for batch in batches])

        summary = (
            _materialize_stale(workspace, survey, batches, broker) if survey.stale else RunSummary()
        )
        materialized = {key.asset_name for key in survey.stale}
        for key, manifest in survey.fresh.items():
            diff = survey.diffs.get(key)
            if key.asset_name not in materialized:
                summary.reused += 1 + (len(diff.unchanged) if diff else 0)
            if store.find_unpublished(manifest):
                with hold_lock(workspace.locks, str(key)):
                    store.publish(key, store.read_manifest(key) or manifest)
            if diff:
                with (records := workspace.get_records(key.task)).lock():
                    records.refresh().publish()
        if survey.diffs and (ignored := list_ignored_files(workspace, survey.diffs.values())):
            summary.warnings.append(
                f"ignored in the inbox: {format_truncated_list(ignored)}; see `daer status`"
            )
        commit_stages(workspace)
        return summary
    finally:
        workspace.save_caches()


def _materialize_stale(
    workspace: Workspace, survey: Survey, batches: list[tuple[str, str]], broker: str | None
) -> RunSummary:
    selection = list(dict.fromkeys(workspace.steps[key].asset.key for key in survey.stale))
    ops = {
        workspace.steps[StepKey(task, "plans")].op.name: {
            "config": {"replan": [f"{task}/{name}" for owner, name in batches if owner == task]}
        }
        for task, _ in batches
    }
    config = {"ops": ops, "loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    result: dg.ExecuteInProcessResult | dg.JobExecutionResult
    with open_instance(workspace) as instance:
        report_stored_assets(workspace, instance, survey.fresh, survey.diffs)
        if broker:
            from pipelines.commands.cluster import execute_on_cluster

            workspace.save_caches()
            result = execute_on_cluster(workspace, instance, selection, broker, config)
        else:
            definitions = build_definitions(workspace, partial(manage_pool_slots, workspace))
            result = definitions.resolve_job_def(JOB).execute_in_process(
                config, instance, asset_selection=selection, raise_on_error=False
            )

    summary = RunSummary()
    keys = {step.op.name: key for key, step in workspace.steps.items()}
    for event in (event for event in result.all_events if event.is_successful_output):
        metadata = event.step_output_data.metadata
        if "computed" in metadata:
            summary.computed += int(str(metadata["computed"].value))
            summary.reused += int(str(metadata["reused"].value))
            if broker and metadata["computed"].value:
                logger.info("computed %s", keys[str(event.step_key).rpartition(".")[2]])
    for check in result.get_asset_check_evaluations():
        if not check.passed and check.severity == dg.AssetCheckSeverity.WARN:
            asset = check.asset_key.to_user_string()
            summary.warnings.append(
                f"{asset}: the check {check.check_name} failed: {check.description}"
            )
    for event in result.get_step_failure_events():
        failure = event.step_failure_data
        if failure.error and failure.error.cls_name == "DagsterExecutionInterruptedError":
            raise KeyboardInterrupt
        if failure.user_failure_data:
            summary.failures += str(failure.user_failure_data.description).splitlines()
        else:
            summary.failures.append(failure.error_display_string)
    if not result.success and not summary.failures:
        raise KeyboardInterrupt
    return summary
