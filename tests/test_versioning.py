"""Records and task files under real git and DVC commands."""

import shutil
import subprocess

from PIL import Image

from tests.workspaces import (
    commit_all,
    keep_tasks,
    read_questions,
    read_report,
    run_command,
    set_params,
    update_workspace,
    write_batch,
)


def read_paid_files(root):
    patterns = (
        "records/event-log/*/*/**/*",
        "reports/scene/tasks/*",
        "reports/scene/escalations/*",
    )
    paths = (path for pattern in patterns for path in root.glob(pattern))
    return {path.relative_to(root): path.read_bytes() for path in paths if path.is_file()}


def test_no_git_or_dvc_command_loses_a_record_or_a_task(workspace, daer, tmp_path):
    keep_tasks(workspace, "scene")
    set_params(workspace, {"scene.plan.budget": "30%"})
    assert daer("init", workspace, "--remote", tmp_path / "remote")[0] == 0
    for key, value in (("user.name", "test"), ("user.email", "test@example.org")):
        run_command(workspace, "git", "config", key, value)
    photos = read_questions(workspace, "scene")[["photo"]].assign(coarse="")

    def plan_batch(number):
        write_batch(workspace, "scene", f"{number}.csv", photos[30 * number : 30 * number + 30])
        update_workspace(workspace)
        assert (workspace / f"reports/scene/tasks/{number}.json").exists()

    (workspace / "photos").mkdir()
    Image.new("RGB", (9, 9)).save(workspace / "photos/private.png")
    plan_batch(0)
    commit_all(workspace, "before the first repro")
    tracked = run_command(
        workspace, "git", "ls-files", "reports", "photos", "records", "inbox"
    ).stdout
    assert tracked.split() == ["reports/metrics.json"]
    assert "computing" not in run_command(workspace, "dvc", "repro").stdout
    commit_all(workspace, "after it")

    commands = [
        ["dvc exp run --name trial --set-param tasks.scene.plan.tries=2"],
        ["dvc exp apply trial"],
        ["git checkout -- .", "dvc checkout --force"],
        ["git checkout --force HEAD~1", "dvc checkout --force", "git checkout -"],
        ["rm -r .daer"],
    ]
    for number, lines in enumerate(commands, 1):
        plan_batch(number)
        expected, answers = (
            read_paid_files(workspace),
            read_report(workspace, "scene", "answers.csv"),
        )
        for line in lines:
            run_command(workspace, *line.split())
            assert read_paid_files(workspace) == expected, line
        update_workspace(workspace)
        assert read_paid_files(workspace) == expected, lines
        assert read_report(workspace, "scene", "answers.csv").equals(answers), lines

    # A plain push, after results and records that only `daer run` has made.
    set_params(workspace, {"scene.rejector.width": 9})
    plan_batch(len(commands) + 1)
    run_command(workspace, "dvc", "push")
    commit_all(workspace, "to share")
    run_command(tmp_path, "git", "clone", workspace, clone := tmp_path / "clone")
    run_command(clone, "dvc", "pull")
    shutil.copytree(workspace / "inbox", clone / "inbox")
    assert update_workspace(clone).computed == 0
    assert read_paid_files(clone) == read_paid_files(workspace)


def test_init_turns_analytics_off_before_dvc_first_runs(tmp_path, daer, monkeypatch):
    calls, run = [], subprocess.run

    def record_call(words, **options):
        if "dvc" in words:
            calls.append(options["env"].get("DVC_NO_ANALYTICS"))
            options["env"] |= {"DVC_NO_ANALYTICS": "1"}
        return run(words, **options)

    monkeypatch.delenv("DVC_NO_ANALYTICS")
    monkeypatch.setattr(subprocess, "run", record_call)
    assert daer("init", tmp_path)[0] == 0
    assert calls == ["1"]
    assert "analytics = false" in (tmp_path / ".dvc/config").read_text()
