"""Alter one fold's gold and labels, refit everything, and that fold's scores must not move."""

import shutil

import pandas as pd
import pytest

from daer_core.data.hashing import assign_folds
from daer_core.tasks.scene import task as scene_task
from daer_core.tasks.viewpoint import study
from tests.workspaces import keep_tasks, set_params, update_workspace, use_copy_of_demo_data

LEAKY_METHOD = """
import pandas as pd
from daer_core import OwnMethod

class Peeking(OwnMethod):
    def score(self, evidence, seeds):
        truth = pd.read_parquet({path!r}).set_index("question")
        return seeds["question"].map(truth["gold"]) - seeds["seed"]
"""
FOLD = 2


def alter_vehicles(data):
    path = data / "pascal3d/veh_pascal3d_kp_valid.csv"
    table = pd.read_csv(path)
    is_in_fold = assign_folds(table["imgPath"].str.extract(r"(\w+)\.jpg")[0]) == FOLD
    table.loc[is_in_fold, "imgKeyptX"] = table["bboxTLX"] + table["bboxBRX"] - table["imgKeyptX"]
    table.loc[is_in_fold, "azimuthClass"] = (table["azimuthClass"] + 140) % 360
    table.to_csv(path, index=False)


def wrap_with_relabelling(read):
    """A scene's label is part of its path and its id, so the reader's result is altered."""

    def read_altered(source):
        dataset = read(source)
        rows = dataset.questions
        is_in_fold = (assign_folds(rows["photo"]) == FOLD) & (rows["split"] == "study")
        rows.loc[is_in_fold, "label"] = (rows["label"] + 5) % 12
        rows["gold"] = rows["label"].map(dict(enumerate(dataset.metadata["seed_of_class"])))
        return dataset

    return read_altered


@pytest.mark.parametrize("task", ["viewpoint", "scene"])
def test_only_methods_that_see_gold_move(workspace, monkeypatch, task):
    questions = workspace / f"artifacts/{task}/dataset/all/questions.parquet"
    (workspace / "leaky.py").write_text(LEAKY_METHOD.format(path=str(questions)))
    keep_tasks(workspace, task)
    set_params(workspace, {f"{task}.methods.leaky.file": "leaky.py"})
    data = use_copy_of_demo_data(workspace, task)
    # The paper's pairing looks at gold, so the pairs are held fixed.
    monkeypatch.setattr(
        study, "mark_nearest_to_gold", lambda seeds, _: ~seeds["question"].duplicated()
    )

    def recompute_scores():
        shutil.rmtree(workspace / f"artifacts/{task}/dataset")
        shutil.rmtree(workspace / f"artifacts/{task}/study_seeds")
        update_workspace(workspace, "scores")
        return pd.read_parquet(workspace / f"reports/{task}/scores.parquet")

    before = recompute_scores()
    if task == "viewpoint":
        alter_vehicles(data)
    else:
        monkeypatch.setattr(
            scene_task, "read_sun397", wrap_with_relabelling(scene_task.read_sun397)
        )
    changed = before.filter(like="score_") != recompute_scores().filter(like="score_")

    changed_methods = {name[6:] for name in changed if changed[name][before["fold"] == FOLD].any()}
    assert changed_methods == {"oracle", "leaky", *["known_distance"] * (task == "viewpoint")}
    assert changed["score_counterfactual"][before["fold"] != FOLD].any()
