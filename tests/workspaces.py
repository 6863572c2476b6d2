"""Test helpers that create and run workspaces."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest
import yaml

from assets.params import PRESETS
from benchmarks._workspaces import keep_tasks as keep_tasks
from benchmarks._workspaces import set_params as set_params
from pipelines.commands.run import run_pipeline
from pipelines.workspace.base import Workspace

CHECKOUT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
BROWSER_ARGUMENTS = [
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic"),
]
# The demo, cut down until a cold run takes seconds.
TINY = {
    "viewpoint.demo": {"training_photos": 90, "study_photos": 36},
    "viewpoint.model.width": 16,
    "viewpoint.model.training.epochs": 30,
    "viewpoint.rejector.training.epochs": 2,
    "viewpoint.belief.locator.training.epochs": 3,
    "viewpoint.belief.pose.width": 16,
    "viewpoint.belief.pose.training.epochs": 4,
    "scene.demo": {"training_photos": 360, "study_photos": 300},
    "scene.closer_look": 18,
    "scene.repeats": 2,
    "scene.study.count": 2,
    "scene.rejector.training.epochs": 2,
    "scene.belief.training.epochs": 8,
}


def write_tiny_params(root, *tasks):
    root.mkdir(parents=True, exist_ok=True)
    (root / "params.yaml").write_bytes((PRESETS / "demo.yaml").read_bytes())
    set_params(root, TINY)
    if tasks:
        keep_tasks(root, *tasks)
    return root


def update_workspace(root, *stages, replan=()):
    outcome = run_pipeline(Workspace(root), stages, replan)
    assert not outcome.failures, "\n".join(outcome.failures)
    return outcome


def parse_computed_units(output):
    return [line.split()[1] for line in output.splitlines() if line.startswith("computing ")]


def parse_computed_stages(output):
    return {"/".join(unit.split("/")[:2]) for unit in parse_computed_units(output)}


def build_environment(**variables):
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | variables


def run_command(root, *arguments, check=True, **variables):
    process = subprocess.run(
        list(map(str, arguments)),
        cwd=root,
        env=build_environment(**variables),
        capture_output=True,
        text=True,
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def commit_all(root, message):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    run_command(root, "git", "add", "-A")
    run_command(root, "git", *identity, "commit", "--allow-empty", "-m", message)


@contextmanager
def start_process(root, *arguments, log=None, **variables):
    """A process that is stopped at the end of the block, if it is still running."""
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w")) if log else subprocess.PIPE
        options = {
            "cwd": root,
            "env": build_environment(**variables),
            "stdout": output,
            "stderr": output,
        }
        process = stack.enter_context(
            subprocess.Popen(list(map(str, arguments)), text=True, **options)
        )
        stack.callback(process.terminate)
        yield process


def require_program(name):
    """CI installs every program, so there a missing one is a failure."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def use_copy_of_demo_data(root, task):
    """Make a task read its simulated data from a directory, as it would a user's."""
    data = shutil.copytree(root / f"artifacts/{task}/demo_data/all", root.parent / "data")
    directories = {
        directory.name: str(directory) for directory in data.iterdir() if directory.is_dir()
    }
    (root / "sources.local.yaml").write_text(yaml.safe_dump(directories))
    set_params(root, {f"{task}.demo": None})
    return data


def copy_source_code(directory):
    for package in ("daer_core", "assets", "pipelines"):
        shutil.copytree(CHECKOUT / package, directory / "code" / package)
    return directory / "code"


def read_questions(root, task, split="study"):
    table = pd.read_parquet(root / "artifacts" / task / "dataset/all/questions.parquet")
    return table[table["split"] == split].reset_index(drop=True)


def write_batch(root, task, name, content):
    path = root / "inbox" / task / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def read_report(root, task, name):
    return pd.read_csv(root / "reports" / task / name)


def read_result_tables(root):
    files = [*(root / "reports/tables").iterdir(), root / "reports/metrics.json"]
    return {file.name: file.read_bytes() for file in files}


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.5)
    pytest.fail(f"timed out after {timeout_seconds} seconds")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def write_new_copy(photo, path):
    """Copy `photo` with other bytes, so that it counts as new."""
    path.write_bytes(photo.read_bytes() + b"new")
    return path


def assert_scorer_agrees(scored, root, task, batch):
    """Beyond its budget, a plan defers what a scorer would review."""
    plan = read_report(root, task, f"plans/{batch}.csv").set_index("question").sort_index()
    scored = scored.set_index("question").sort_index()
    columns = plan.filter(regex="^(score$|used_|predicted_|seed_source)").columns
    pd.testing.assert_frame_equal(scored[columns], plan[columns], check_dtype=False, rtol=1e-3)
    is_deferred = plan["decision"] == "deferred"
    assert scored["decision"][~is_deferred].tolist() == plan["decision"][~is_deferred].tolist()
    assert set(scored["decision"][is_deferred]) <= {"requery", "escalate"}
