"""No fault may leave a wrong result that looks right, or lose what users gave."""

import errno
import json
import os
import random
import shutil
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
import torch
from botocore.config import Config

from assets.scope import GPU_POOL
from daer_core.errors import DaerError
from daer_core.nn import resumption
from daer_core.nn.training import fork_rng, train_network
from daer_core.params import TrainingConfig
from daer_core.tasks.scene import task as scenes
from pipelines.execution.instance import open_instance
from pipelines.inbox import s3 as s3_inbox
from pipelines.store import artifacts
from pipelines.workspace.base import Workspace
from tests.workspaces import (
    copy_source_code,
    keep_tasks,
    parse_computed_units,
    read_result_tables,
    run_command,
    set_params,
    start_process,
    update_workspace,
    use_copy_of_demo_data,
)

KILLS = int(os.environ.get("DAER_TEST_KILLS", 4))


def list_results(root):
    return {path: path.stat().st_mtime_ns for path in root.glob("artifacts/*/*/*/cell.json")}


def find_temporary_files(root):
    patterns = ("**/*.partial", "artifacts/.staging/*", ".daer/runs/*.alive", ".daer/unfinished/*")
    return [path for pattern in patterns for path in root.glob(pattern)]


def test_killed_and_interrupted_runs_end_with_the_same_tables(built_workspace, tmp_path):
    """Each run is stopped at a random moment after it has started on its first cell."""
    chance, root = random.Random(0), tmp_path / "w"
    root.mkdir()
    shutil.copy(built_workspace / "params.yaml", root)

    def finish():
        kept = list_results(root)
        update_workspace(root)
        assert kept.items() <= list_results(root).items()
        assert read_result_tables(root) == read_result_tables(built_workspace)
        assert find_temporary_files(root) == []

    for stop in [signal.SIGINT, *[signal.SIGKILL] * KILLS]:
        if (root / "reports/index.html").exists():
            finish()
            shutil.rmtree(root / "artifacts")
            shutil.rmtree(root / "reports")
        kept = list_results(root)
        with start_process(root, "daer", "run") as run:
            assert run.stdout.readline().startswith("computing ")
            time.sleep(chance.uniform(0, 2.5))
            run.send_signal(stop)
            assert "Traceback" not in run.communicate(timeout=60)[1]
            assert stop == signal.SIGKILL or run.returncode
        assert kept.items() <= list_results(root).items()
    finish()
    with open_instance(Workspace(root)) as instance:
        assert instance.event_log_storage.get_concurrency_info(GPU_POOL).pending_steps == []


def test_ctrl_c_during_garbage_collection_stops_the_run(workspace, daer, monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def write_slowly(path, value):
        monkeypatch.setattr(artifacts, "write_value", write)
        Garbage()
        time.sleep(10)
        write(path, value)

    write = artifacts.write_value
    monkeypatch.setattr(artifacts, "write_value", write_slowly)
    set_params(workspace, {"scene.rejector.width": 9})
    status, out, err = daer("run", cwd=workspace)
    assert (status, len(parse_computed_units(out)), "Traceback" in err) == (130, 1, False)
    assert find_temporary_files(workspace) == []


def test_two_runs_at_once_compute_each_cell_once(workspace, built_workspace):
    shutil.rmtree(workspace / "artifacts/scene")
    set_params(workspace, {"gpu_slots": 2})
    with (
        start_process(workspace, "daer", "run") as one,
        start_process(workspace, "daer", "run") as other,
    ):
        outputs = [run.communicate(timeout=300) for run in (one, other)]
        assert (one.returncode, other.returncode) == (0, 0), outputs
    cells = [str(key) for key in Workspace(workspace).steps if key.task == "scene"]
    assert sorted(parse_computed_units(outputs[0][0] + outputs[1][0])) == sorted(cells)
    assert read_result_tables(workspace) == read_result_tables(built_workspace)


@pytest.mark.parametrize("name", ["weights.safetensors", "cell.json"])
@pytest.mark.parametrize("damage", ["truncate", "alter", "delete"])
def test_a_damaged_artifact_is_rebuilt(workspace, built_workspace, daer, name, damage):
    update_workspace(workspace)
    path = workspace / "artifacts/scene/task_model/all" / name
    content, status = path.read_bytes(), path.stat()
    altered = content[:300] + bytes([content[300] ^ 1]) + content[301:]
    path.write_bytes(content[:-9] if damage == "truncate" else altered)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if damage == "delete":
        path.unlink()
    (workspace / "reports/tables/table1.md").write_text("DAER wins")
    assert parse_computed_units(daer("run", cwd=workspace)[1]) == ["scene/task_model"]
    assert path.read_bytes() == content
    assert read_result_tables(workspace) == read_result_tables(built_workspace)


def test_a_newer_format_is_refused_by_name(workspace, daer):
    path = workspace / "artifacts/scene/scores/all/cell.json"
    path.write_text(json.dumps({"format": 2}))
    assert f"{path} has format 2" in daer("run", cwd=workspace)[2]
    assert json.loads(path.read_text()) == {"format": 2}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_cannot_be_written_harms_nothing(
    workspace, built_workspace, daer, monkeypatch, code
):
    def write_partially(path, _value):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"half")
        raise OSError(code, os.strerror(code), str(path))

    before = (workspace / "params.yaml").read_text()
    set_params(workspace, {"scene.rejector.width": 9})
    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "write_value", write_partially)
        status, _, err = daer("run", cwd=workspace)
    assert (status, os.strerror(code) in err, "Traceback" in err) == (1, True, False)
    assert find_temporary_files(workspace) == []
    (workspace / "params.yaml").write_text(before)
    assert update_workspace(workspace).computed == 0
    assert read_result_tables(workspace) == read_result_tables(built_workspace)


def test_an_input_that_changes_while_it_is_read_is_not_stored(workspace, daer, monkeypatch):
    listing = use_copy_of_demo_data(workspace, "scene") / "sun397/Testing_01.txt"
    listing.write_text(listing.read_text() + "\n")
    read, stored = scenes.read_sun397, list_results(workspace)

    def read_with_race(source):
        listing.write_text(listing.read_text().partition("\n")[2])
        return read(source)

    monkeypatch.setattr(scenes, "read_sun397", read_with_race)
    assert (
        "sun397 changed while scene/dataset read it"
        in daer("run", "scene/dataset", cwd=workspace)[2]
    )
    assert list_results(workspace) == stored


def test_code_that_changes_during_a_run_is_not_stored(workspace, tmp_path):
    code = copy_source_code(tmp_path)
    for stage in ("task_model", "rejectors"):
        shutil.rmtree(workspace / "artifacts/scene" / stage)
    with start_process(workspace, "daer", "run", "scene/rejectors", PYTHONPATH=str(code)) as run:
        assert run.stdout.readline() == "computing scene/task_model\n"
        with (code / "daer_core/methods/dual_loss.py").open("a") as file:
            file.write("# edited\n")
        assert "dual_loss.py changed after this process started" in run.communicate()[1]
    assert not (workspace / "artifacts/scene/rejectors").exists()


@pytest.mark.parametrize("fault", ["slow", "refusing", "dropping"])
def test_a_failing_s3_gets_a_few_tries_and_then_a_message(tmp_path, monkeypatch, fault):
    listing = "<ListBucketResult><Contents><Key>a.csv</Key><ETag>1</ETag><Size>99</Size>"
    listing, requests = listing + "</Contents></ListBucketResult>", []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if fault == "slow":
                return time.sleep(0.5)
            body = listing.encode() if "list-type" in self.path else b"photo\n"
            self.send_response(503 if fault == "refusing" else 200)
            self.send_header("Content-Length", len(body) if "list-type" in self.path else 99)
            self.send_header("ETag", "1")
            self.end_headers()
            return self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET  # noqa: N815

    quick = s3_inbox.CLIENT_CONFIG.merge(Config(read_timeout=0.2))
    monkeypatch.setattr(s3_inbox, "CLIENT_CONFIG", quick)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(DaerError, match=r"s3://team/ cannot be read.*then run again"):
            s3_inbox.mirror("s3://team/", f"http://127.0.0.1:{server.server_port}", tmp_path / "in")
        server.shutdown()
    assert 3 <= len(requests) <= 6
    assert list(tmp_path.glob("in/*")) == []


def test_a_model_hub_that_cannot_be_reached_gets_a_message(workspace, tmp_path):
    set_params(workspace, {"scene.features.backbone": "resnet18.tv_in1k"})
    hub = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        done = run_command(workspace, "daer", "run", "scene/features", check=False, **hub)
        server.shutdown()
    assert "resnet18.tv_in1k could not be fetched" in done.stderr
    assert "Traceback" not in done.stderr


def test_training_that_diverges_fails_loudly(workspace, daer):
    set_params(workspace, {"scene.rejector.training.learning_rate": 1e30})
    status, _, err = daer("run", cwd=workspace)
    assert (status, "training diverged in epoch 1" in err) == (1, True)


def test_interrupted_training_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(resumption, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(resumption, "_WORK_PER_SAVE", 0)
    inputs, recipe = torch.randn(40, 3), TrainingConfig(epochs=5, batch_size=20, learning_rate=0.1)

    def train_twice(directory, stop_at=None):
        steps, models = [], []

        def compute_loss(rows):
            steps.append(rows)
            if len(steps) == stop_at:
                raise KeyboardInterrupt
            return models[-1](inputs[rows]).square().mean()

        with fork_rng(1), resumption.enable_resumption(directory):
            for _ in range(2):
                models.append(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 2)))
                train_network(
                    models[-1],
                    compute_loss,
                    40,
                    recipe,
                    "",
                    lambda: models[-1](inputs).abs().sum().item(),
                )
        return len(steps), [model.state_dict() for model in models]

    _, expected = train_twice(tmp_path / "calm")
    with pytest.raises(KeyboardInterrupt):
        train_twice(tmp_path / "stopped", stop_at=16)
    steps, actual = train_twice(tmp_path / "stopped")
    assert steps == 6
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_study_that_is_too_small_or_has_one_class_gets_a_message(workspace, daer):
    data = use_copy_of_demo_data(workspace, "scene") / "sun397"
    testing = data / "Testing_01.txt"
    testing.write_text("".join(testing.read_text().splitlines(keepends=True)[:4]))
    assert "4 photos fill only" in daer("run", "scene", cwd=workspace)[2]
    (data / "ClassName.txt").write_text("/d/dome\n")
    assert "with one class, no seed can add an error" in daer("run", "scene")[2]


def test_a_study_with_no_harmful_seed_gets_tables_of_zeros(workspace, daer):
    keep_tasks(workspace, "viewpoint")
    data = use_copy_of_demo_data(workspace, "viewpoint")
    gold = pd.read_parquet(workspace / "artifacts/viewpoint/dataset/all/questions.parquet")
    (data / "clicks/simulated_crowd.csv").unlink()
    gold.rename(columns={"gold_x": "x", "gold_y": "y"}).query("split == 'study'")[
        ["question", "x", "y"]
    ].to_csv(data / "clicks/perfect.csv", index=False)
    update_workspace(workspace)
    assert pd.read_csv(workspace / "reports/tables/table1.csv")["amae"].eq(0).all()
    assert not any(b"nan" in text.lower() for text in read_result_tables(workspace).values())
    assert "No seed of the study adds any error" in (workspace / "reports/index.html").read_text()


def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    with (tmp_path / "large.csv").open("w") as file:
        file.truncate(2**31)
    (tmp_path / "long.csv").write_text("photo,coarse\n" + "a,3\n" * 10_001_000)
    (tmp_path / "wide.csv").write_text("photo,coarse" + ",a" * 100_000)
    (tmp_path / "deep.json").write_text("[" * 1_000_000)
    for file in tmp_path.iterdir():
        capped = ["bash", "-c", 'ulimit -d 1000000; daer seeds "$0"', file]
        done = run_command(tmp_path, *capped, check=False, OMP_NUM_THREADS="1")
        assert file.name in done.stderr
        assert "the limit of" in done.stderr
