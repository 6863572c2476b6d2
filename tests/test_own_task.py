"""A user's own task and methods, from the examples."""

import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.crowd_files import (
    build_annotation,
    build_click_result,
    build_exported_task,
    build_mturk_csv,
)
from tests.workspaces import (
    CHECKOUT,
    parse_computed_stages,
    read_report,
    set_params,
    update_workspace,
    write_batch,
)

SEED = ["seed_x", "seed_y", "seed_side"]
# Listed seeds, and a model that cannot be cut in two.
ROUNDING = """
from daer_core import OwnTask
from torch import nn
from rounding_rule import STEP

class Rounding(OwnTask):
    seed_names, output_names, max_loss = ["hint"], ["number"], 100
    seeds = [[0], [1], [2]]

    def forward(self, photo, seed):
        return [(float(photo.read_text()) + STEP * seed.item()) // 10]

    def loss(self, outputs, truth):
        return 100 * (outputs != truth)[..., 0]

    def is_correct(self, seeds, gold, errors):
        return (seeds == gold)[..., 0]

    def rejector(self, inputs, outputs):
        return nn.Linear(inputs, outputs)
"""


def test_tracking_gets_the_whole_chain(tmp_path, daer, monkeypatch):
    monkeypatch.setattr("pipelines.inbox.listing.QUIET_SECONDS", 0)
    shutil.copy(CHECKOUT / "examples/tracking.py", tmp_path)
    runpy.run_path(f"{tmp_path}/tracking.py")["write_study"](tmp_path / "clips", 100)
    (tmp_path / "params.yaml").write_text(
        "preset: demo\ntasks:\n  tracking: {file: tracking.py, folder: clips, samples: 32}\n"
    )
    set_params(tmp_path, {"tracking.plan.repair": False})
    study = pd.read_csv(tmp_path / "clips/study.csv")
    write_batch(tmp_path, "tracking", "1.csv", study[["photo", *SEED]].head(20))
    update_workspace(tmp_path)

    metrics = json.loads((tmp_path / "reports/metrics.json").read_text())["tracking"]
    assert {"size_change", "correctness", "regression", "no_seed"} < set(metrics)
    assert (
        max(metrics[name]["amae"] for name in ("daer", "counterfactual"))
        < metrics["random"]["amae"] / 2
    )
    assert "Tracking from a first-frame box" in (tmp_path / "reports/index.html").read_text()

    rows = read_report(tmp_path, "tracking", "plans/1.csv").set_index("question")
    scores = pd.read_parquet(tmp_path / "reports/tracking/scores.parquet").set_index("question")
    threshold = scores["score_counterfactual"].nlargest(11).iloc[-1]
    assert (rows["decision"] == "accept").tolist() == (rows["score"] <= threshold + 1e-3).tolist()
    assert rows["decision"].tolist().count("requery") == 2
    for ours, theirs in (("score", "score_counterfactual"), ("additional_error",) * 2):
        assert rows[ours].tolist() == pytest.approx(scores[theirs][rows.index].tolist(), abs=1e-3)

    tasks = read_report(tmp_path, "tracking", "tasks/1.csv")
    tasks[SEED] = study.set_index("photo").filter(like="gold").loc[tasks["photo"]].to_numpy()
    write_batch(tmp_path, "tracking", "2.csv", tasks)
    update_workspace(tmp_path)
    answers = read_report(tmp_path, "tracking", "answers.csv").set_index("question")
    assert (
        answers.loc[tasks["question"], ["additional_error", "tries"]].to_numpy().tolist()
        == [[0, 2]] * 2
    )

    # Beside its batch, a file with a study photo's name is still a new photo.
    write_batch(tmp_path, "tracking", "new/3.csv", study[["photo", *SEED]][3:4])
    runpy.run_path(f"{tmp_path}/tracking.py")["write_study"](tmp_path / "more", 101)
    shutil.copy(tmp_path / "more/100.gif", tmp_path / "inbox/tracking/new/3.gif")
    update_workspace(tmp_path)
    plan = read_report(tmp_path, "tracking", "plans/new/3.csv").set_index("batch")
    assert plan["photo"]["new/3"] == "inbox/tracking/new/3.gif"
    assert daer("explain", "3.gif", cwd=tmp_path)[1].startswith(
        "reports/explained/tracking-3.gif.png"
    )


def test_listed_seeds_and_a_model_in_one_piece(tmp_path, daer):
    (tmp_path / "rounding.py").write_text(ROUNDING)
    (tmp_path / "rounding_rule.py").write_text("STEP = 3")
    (tmp_path / "params.yaml").write_text("preset: demo\ntasks: {sums: {file: rounding.py}}\n")
    (tmp_path / "sums").mkdir()
    numbers = np.arange(40)
    for number in numbers:
        (tmp_path / f"sums/{number}.txt").write_text(str(number))
    study = pd.DataFrame({"photo": [f"{n}.txt" for n in numbers], "seed_hint": numbers % 3})
    study = study.assign(gold_hint=0, truth_number=numbers // 10)
    study.to_csv(tmp_path / "sums/study.csv", index=False)

    def errors():
        update_workspace(tmp_path, "scores")
        table = pd.read_parquet(tmp_path / "reports/sums/scores.parquet").set_index("photo")
        return table["additional_error"][study["photo"]].tolist()

    assert errors() == (100 * (numbers % 10 + 3 * (numbers % 3) >= 10)).tolist()
    (tmp_path / "rounding_rule.py").write_text("STEP = 1")
    assert errors() == (100 * (numbers % 10 + numbers % 3 >= 10)).tolist()

    (tmp_path / "rounding.py").write_text(ROUNDING.replace("// 10]", "// 10, 0]"))
    assert "Rounding.respond gave the shape (3, 2), not (3, 1)" in daer("run", cwd=tmp_path)[2]
    study.assign(seed_hint=7).to_csv(tmp_path / "sums/study.csv", index=False)
    assert "row 2: seed_hint '7' is not one of the task's `seeds`" in daer("run")[2]
    (tmp_path / "rounding.py").write_text(ROUNDING.replace("def loss", "def cost"))
    assert "Rounding has no method loss" in daer("run")[2]


@pytest.mark.parametrize(("task", "table"), [("viewpoint", "table1"), ("scene", "table2")])
def test_a_method_joins_the_tables_and_nothing_is_retrained(workspace, daer, task, table):
    shutil.copy(CHECKOUT / "examples/disagreement.py", workspace)
    scores = pd.read_parquet(workspace / f"reports/{task}/scores.parquet")
    outside = scores[["question", "run"]].assign(score_theirs=scores["score_daer"]).sample(frac=1)
    outside.to_csv(workspace / "theirs.csv", index=False)
    methods = {"rare": {"file": "disagreement.py"}, "theirs": {"table": "theirs.csv"}}
    set_params(workspace, {f"{task}.methods": methods})
    stages = {f"{task}/{stage}" for stage in ("methods", "scores", "findings")}
    assert parse_computed_stages(daer("run", "tables", cwd=workspace)[1]) == stages | {
        "summary/tables"
    }
    amae = pd.read_csv(workspace / f"reports/tables/{table}.csv").set_index("method")["amae"]
    assert amae["theirs"] == pytest.approx(amae["daer"])
    assert amae["oracle"] < amae["rare"] != amae["random"]

    for rows, message in (
        (outside[1:], "there is no row for"),
        (pd.concat([outside] * 2), "stand twice"),
    ):
        rows.to_csv(workspace / "theirs.csv", index=False)
        assert message in daer("run", "scores")[2]


def test_a_method_sees_photos_but_no_gold_of_the_seeds_that_it_scores(workspace):
    (workspace / "nosy.py").write_text("""
from daer_core import OwnMethod

class Nosy(OwnMethod):
    def fit(self, training, validation):
        first, second = (set(lesson.questions["photo"]) for lesson in (training, validation))
        assert first and not first & second
        self.seen = first | second

    def score(self, evidence, seeds):
        assert not self.seen & set(evidence.questions["photo"])
        hidden = {"gold", "gold_x", "azimuth", "paired", "additional_error"}
        assert not hidden & {*evidence.questions, *seeds}
        return [evidence.photo(int(row)).width for row in evidence.rows_of(seeds)]
""")
    set_params(workspace, {"viewpoint.methods.nosy.file": "nosy.py"})
    update_workspace(workspace, "scores")
    assert set(pd.read_parquet(workspace / "reports/viewpoint/scores.parquet")["score_nosy"]) == {
        160
    }


def test_a_click_task_with_masks_gets_the_whole_chain(tmp_path, daer, monkeypatch):
    monkeypatch.setattr("pipelines.inbox.listing.QUIET_SECONDS", 0)
    example, root = CHECKOUT / "examples/click_masks.py", tmp_path / "workspace"
    runpy.run_path(example)["write_study"](tmp_path / "shapes", 60)
    assert daer("init", root, "--task", example, "--task-data", tmp_path / "shapes")[0] == 0
    clicks = pd.read_csv(tmp_path / "shapes/answers/simulated_crowd.csv")
    rows = [
        {
            "inputs": {"image_url": f"https://example.org/{photo}", "object": name},
            "clicks": [(x, y)],
            "size": (96, 96),
        }
        for photo, name, x, y in clicks[60:].itertuples(index=False)
    ]
    (tmp_path / "shapes/answers/mturk.csv").write_text(build_mturk_csv(rows))
    clicks[:60].to_csv(tmp_path / "shapes/answers/simulated_crowd.csv", index=False)

    # A new photo and a study photo. On each, the click for the box misses it.
    gold = pd.read_csv(tmp_path / "shapes/objects.csv")[:2]
    (root / "photos").mkdir()
    Image.open(tmp_path / "shapes/photos/0.png").save(root / "photos/new.bmp")
    positions = {"ball": gold[["gold_x", "gold_y"]].iloc[0], "box": (1, 1)}
    tasks = [
        build_exported_task(
            {"image": photo, "object": name},
            build_annotation(1, build_click_result(*position, size=(96, 96))),
        )
        for photo in ("photos/new.bmp", "click_masks/photos/0.png")
        for name, position in positions.items()
    ]
    set_params(root, {"click_masks.plan.budget": "50%", "click_masks.plan.repair": False})
    write_batch(root, "click_masks", "1.json", tasks)
    update_workspace(root)

    reports = root / "reports/click_masks"
    assert len(pd.read_parquet(reports / "scores.parquet")) == 120
    metrics = json.loads((root / "reports/metrics.json").read_text())["click_masks"]
    assert "mask_area" in metrics
    assert (
        max(metrics[name]["amae"] for name in ("daer", "counterfactual"))
        < metrics["random"]["amae"] / 2
    )
    panels = json.loads((root / "artifacts/click_masks/figures/all/panels.json").read_text())
    assert [bool(panel["scale"]) for panel in panels["predicted"]] == [True] * 9

    plan = read_report(root, "click_masks", "plans/1.csv").sort_values(["object", "photo"])
    assert (plan["decision"] == "requery").tolist() == [False, False, True, True]
    assert plan["score"].iloc[:2].max() < 5 < 50 < plan["score"].iloc[2:].min()
    assert plan["score"].iloc[0] == pytest.approx(plan["score"].iloc[1], abs=2)
    assert plan["additional_error"].notna().sum() == 2
    runs = np.array(plan["predicted_mask"].iloc[0].split(), int)
    assert (runs.sum(), runs[1::2].sum()) == (24 * 24, plan["predicted_area"].iloc[0])
    assert len(list(root.glob(".daer/caches/click_masks/features/*/*"))) == 1

    issued = json.loads((reports / "tasks/1.json").read_text())
    assert [task["data"]["prompt"] for task in issued] == ["Click the box."] * 2
    corrected = build_click_result(*gold[["gold_x", "gold_y"]].iloc[1], size=(96, 96))
    write_batch(
        root,
        "click_masks",
        "2.json",
        [build_exported_task(task["data"], build_annotation(2, corrected)) for task in issued],
    )
    update_workspace(root)
    answers = read_report(root, "click_masks", "answers.csv")
    assert answers["additional_error"].max() == 0
    assert sorted(answers["tries"]) == [1, 1, 2, 2]
    assert daer("explain", "photos/new.bmp", cwd=root)[1].startswith(
        "reports/explained/click_masks-"
    )


def test_init_adds_a_task_and_overwrites_nothing(tmp_path, daer):
    example, root = CHECKOUT / "examples/tracking.py", tmp_path / "workspace"
    assert daer("init", root)[0] == 0
    before = (root / "params.yaml").read_text()
    for _ in range(2):
        assert "viewpoint and scene and tracking" in daer("init", root, "--task", example)[1]
    assert (root / "params.yaml").read_text() == before + '  tracking: {file: "tracking.py"}\n'
    assert (root / "inbox/tracking").is_dir()

    (root / "tracking.py").write_text("# edited")
    assert "exists with other content" in daer("init", root, "--task", example)[2]
    shutil.copy(example, tmp_path / "scene.py")
    assert "not a name that daer uses" in daer("init", root, "--task", tmp_path / "scene.py")[2]
    (root / "params.yaml").write_text("preset: demo\ntasks: {scene: {}}\n")
    assert "was left alone; add `tracking:" in daer("init", root, "--task", root / "tracking.py")[2]
    assert "--task-data needs --task" in daer("init", root, "--task-data", tmp_path)[2]
