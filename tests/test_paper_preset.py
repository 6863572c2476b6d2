"""The paper preset end to end, on a little simulated data, with narrow models and one epoch."""

import pandas as pd
import pytest
import torch

from daer_core.params import DemoParams
from daer_core.tasks.scene import simulation as scenes
from daer_core.tasks.viewpoint import simulation as vehicles
from pipelines.store import artifacts
from tests import published
from tests.workspaces import read_questions, read_report, set_params, update_workspace, write_batch

PIXEL_FEATURE_PARAMS = {
    "features.backbone": "pixels",
    "features.size": 16,
    "closer_look": None,
    "repeats": 1,
}
TRAINING_SECTIONS = {
    "viewpoint": [
        "model.training",
        "rejector.training",
        "belief.locator.training",
        "belief.pose.training",
    ],
    "scene": [
        "model.classifier",
        "model.plugin",
        "study.training",
        "rejector.training",
        "rejector.ablations",
    ],
}


def create_small_workspace(tmp_path, daer, task, *options):
    root = tmp_path / "w"
    assert daer("init", root, "--preset", "paper", *options)[0] == 0
    changes = PIXEL_FEATURE_PARAMS | {"model.width": 16, "model.pretrained": False}
    changes |= {f"{section}.epochs": 1 for section in TRAINING_SECTIONS[task]}
    set_params(root, {f"{task}.{key}": value for key, value in changes.items()})
    return root


def write_files(directory, files):
    for name, content in files.items():
        artifacts.write_value(directory / name, content)


@pytest.fixture(autouse=True)
def disable_inbox_delay(monkeypatch):
    monkeypatch.setattr("pipelines.inbox.listing.QUIET_SECONDS", 0)
    torch.manual_seed(0)


def test_viewpoint_from_a_checkpoint_with_the_published_folds(tmp_path, daer):
    write_files(tmp_path, vehicles.simulate_vehicles(DemoParams(training_photos=3, study_photos=5)))
    crowd = pd.read_csv(tmp_path / "clicks/simulated_crowd.csv")
    (tmp_path / "clicks/simulated_crowd.csv").unlink()
    for fold, (_, rows) in enumerate(crowd.groupby("Input.image_url", sort=False)):
        rows.to_csv(tmp_path / f"clicks/test_{4 - fold}.csv", index=False)
    torch.save(published.create_click_here_state(16), tmp_path / "clickhere.weights")
    options = [f"--{name}={tmp_path / name}" for name in ("pascal3d", "clicks")]
    options.append(f"--checkpoint=viewpoint={tmp_path / 'clickhere.weights'}")
    root = create_small_workspace(tmp_path, daer, "viewpoint", *options)
    write_batch(root, "viewpoint", "1.csv", crowd)
    update_workspace(root)

    scores = pd.read_parquet(root / "reports/viewpoint/scores.parquet")
    assert (scores["run"] == 4 - scores["photo"].str[-1].astype(int)).all()
    assert "from the user's checkpoint" in (root / "reports/tables/table1.md").read_text()
    plan = read_report(root, "viewpoint", "plans/1.csv").set_index("question")
    study = pd.read_parquet(root / "reports/viewpoint/calibration.parquet").set_index("question")
    assert plan["score"].tolist() == pytest.approx(
        study["score_counterfactual"][plan.index].tolist(), rel=1e-3, abs=1e-5
    )

    set_params(root, {"viewpoint.model.checkpoint": False})
    assert update_workspace(root, "exact_errors").computed == 2


def test_scene_with_no_checkpoint_and_the_authors_split(tmp_path, daer):
    write_files(tmp_path, scenes.simulate_scenes(DemoParams(training_photos=12, study_photos=156)))
    root = create_small_workspace(tmp_path, daer, "scene", "--sun397", tmp_path / "sun397")
    for model in ("study", "rejector"):
        set_params(
            root, {f"scene.{model}.network": "test_resnet", f"scene.{model}.pretrained": False}
        )
    set_params(root, {"scene.study.count": 1})
    write_batch(root, "scene", "1.csv", "photo,coarse\nd/dome/train_000002.jpg,\n")
    update_workspace(root)

    assert len(read_questions(root, "scene", "validation")) == 120
    assert len(pd.read_parquet(root / "reports/scene/scores.parquet")) == 36
    assert "not the published checkpoint" in (root / "reports/tables/table2.md").read_text()
    assert read_report(root, "scene", "plans/1.csv")["score"].notna().all()
