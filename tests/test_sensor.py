"""The inbox sensor, with each of its requests run as the daemon would run it."""

import errno

import dagster as dg
import pytest

from pipelines.definitions import build_ui_definitions
from pipelines.execution import sensor
from pipelines.execution.instance import open_instance
from pipelines.store import records
from pipelines.workspace.base import Workspace
from tests.workspaces import keep_tasks, read_questions, write_batch


@pytest.fixture
def poll(workspace):
    """Evaluate the sensor once. Return whether its run succeeded, or None if it started none."""
    keep_tasks(workspace, "scene")
    with open_instance(Workspace(workspace)) as instance:
        defined = build_ui_definitions(workspace)
        context = dg.build_sensor_context(instance)

        def poll_once():
            request = defined.resolve_sensor_def("inbox")(context)
            if isinstance(request, dg.SkipReason):
                return None
            job = build_ui_definitions(workspace).resolve_job_def("refresh")
            options = {"instance": instance, "tags": request.tags, "raise_on_error": False}
            return job.execute_in_process(
                asset_selection=request.asset_selection, **options
            ).success

        poll_once.instance = instance
        yield poll_once


def write_good_batch(workspace):
    photos = read_questions(workspace, "scene")[["photo"]].head(5)
    write_batch(workspace, "scene", "good.csv", photos.assign(coarse=""))


def test_a_bad_batch_starts_one_run_and_its_removal_clears_the_check(workspace, poll):
    assert poll() is None
    write_good_batch(workspace)
    bad = write_batch(workspace, "scene", "bad.csv", "photo,coarse\nnobody.jpg,indoor\n")
    assert [poll(), poll(), poll()] == [False, None, None]
    bad.unlink()
    assert [poll(), poll()] == [True, None]
    key = dg.AssetCheckKey(dg.AssetKey(["scene", "plans"]), "every_batch_has_a_plan")
    assert poll.instance.get_latest_asset_check_evaluation_record(key).evaluation.passed


def test_a_run_that_failed_for_a_passing_cause_is_retried(workspace, poll, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_good_batch(workspace)
    with monkeypatch.context() as patch:
        patch.setattr(records, "write_record", fail_to_write)
        patch.setattr(sensor, "RETRY_DELAYS_SECONDS", (3600,))
        assert [poll(), poll()] == [False, None]
    assert not (workspace / "reports/scene/plans/good.csv").exists()
    monkeypatch.setattr(sensor, "RETRY_DELAYS_SECONDS", (0,))
    assert [poll(), poll()] == [True, None]
    assert (workspace / "reports/scene/plans/good.csv").exists()
