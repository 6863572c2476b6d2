"""Runs as the Dagster UI launches them: any selection, with config."""

import shutil

import dagster as dg
import pytest

from pipelines.definitions import JOB, build_ui_definitions
from pipelines.execution.instance import open_instance
from pipelines.workspace.base import Workspace
from tests.workspaces import (
    CHECKOUT,
    keep_tasks,
    read_questions,
    read_report,
    set_params,
    update_workspace,
    write_batch,
)


@pytest.fixture
def launch_run(workspace):
    keep_tasks(workspace, "scene")
    with open_instance(Workspace(workspace)) as instance:

        def launch(*assets, **plan_config):
            job = build_ui_definitions(workspace).resolve_job_def(JOB)
            config = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
            config["ops"] = {"scene__plans": {"config": plan_config}} if plan_config else {}
            selection = [dg.AssetKey.from_user_string(name) for name in assets] or None
            return job.execute_in_process(
                config, instance, asset_selection=selection, raise_on_error=False
            )

        launch.instance = instance
        yield launch


def get_error(result):
    [event] = result.get_step_failure_events()
    return event.step_failure_data.error.message


def write_scene_batch(workspace, name, rows):
    write_batch(
        workspace,
        "scene",
        name,
        read_questions(workspace, "scene")[["photo"]][rows].assign(coarse=""),
    )


def test_an_asset_with_a_stale_input_fails_and_names_it(workspace, launch_run):
    set_params(workspace, {"scene.tables.targets": [3]})
    error = get_error(launch_run("summary/tables"))
    assert "scene/findings is stale (parameter tasks.scene.tables.targets changed)" in error
    assert launch_run("scene/findings", "summary/tables").success


def test_config_is_applied_and_each_plan_is_shown(workspace, launch_run):
    write_scene_batch(workspace, "a.csv", slice(40))
    write_scene_batch(workspace, "b.csv", slice(40, 80))
    result = launch_run("scene/plans", budget="0")
    [metadata] = (
        event.metadata for event in result.asset_materializations_for_node("scene__plans")
    )
    assert {"plan for a", "plan for b"} <= metadata.keys()
    assert metadata["dagster/row_count"].value == 80
    assert "status" in [column.name for column in metadata["dagster/column_schema"].schema.columns]
    assert set(read_report(workspace, "scene", "answers.csv")["status"]) == {"accepted"}

    assert launch_run("scene/plans", budget="5", replan=["b"]).success
    assert len(read_report(workspace, "scene", "tasks/b.csv")) in range(1, 6)
    assert "there is none" in get_error(launch_run("scene/plans", budget="5"))
    assert "budget: String should match" in get_error(launch_run("scene/plans", budget="much"))


def test_every_op_refuses_unknown_config(workspace):
    job = build_ui_definitions(workspace).resolve_job_def(JOB)
    for config in (
        *({"ops": {node.name: {"config": {"budgt": 5}}}} for node in job.nodes),
        *({"resources": {key: {"config": {"budget": 5}}}} for key in ("workspace", "io_manager")),
    ):
        with pytest.raises(dg.DagsterInvalidConfigError):
            dg.validate_run_config(job, config)


def test_a_bad_batch_is_named_in_the_runs_error(workspace, launch_run):
    write_batch(workspace, "scene", "bad.csv", "photo,coarse\nnobody.jpg,indoor\n")
    assert "bad.csv, row 2: photo 'nobody.jpg'" in get_error(launch_run("scene/plans"))


def test_pulled_results_show_as_materialized_and_an_idle_run_stores_little(workspace, launch_run):
    def measure_history():
        files = (workspace / ".daer/dagster/history").rglob("*.db")
        return sum(file.stat().st_size for file in files)

    keys = [asset.key for asset in Workspace(workspace).assets]
    launch_run.instance.wipe_assets(keys)
    assert launch_run("summary/tables").success
    events = launch_run.instance.get_latest_materialization_events(keys)
    assert {key.path[-1] for key in keys if not events.get(key)} == {"report"}
    assert (
        "data:image"
        in events[dg.AssetKey(["scene", "figures"])].asset_materialization.metadata["cases"].value
    )

    assert launch_run().success
    size = measure_history()
    assert launch_run().success
    assert measure_history() - size < 1_500_000


def test_a_new_comparison_method_leaves_plans_current(workspace, daer):
    write_scene_batch(workspace, "a.csv", slice(9))
    update_workspace(workspace, "scene/plans")
    shutil.copy(CHECKOUT / "examples/disagreement.py", workspace)
    set_params(workspace, {"scene.methods.rare.file": "disagreement.py"})
    update_workspace(workspace, "scene/plans")
    assert "earlier models" not in daer("status", cwd=workspace)[1]
    set_params(workspace, {"scene.plan.tries": 2})
    assert "a planned with earlier models" in daer("status")[1]
