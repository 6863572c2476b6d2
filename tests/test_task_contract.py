"""One contract, checked on every task: built in, as published, and from a user's file."""

import runpy
import shutil
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml

from assets.params import PRESETS
from daer_core.data.dataset import STUDY, TRAIN
from daer_core.data.hashing import compute_file_digest
from daer_core.data.sources import Source
from daer_core.evidence import Evidence
from daer_core.methods.counterfactual import Counterfactual
from daer_core.params import DemoParams
from daer_core.seeds.panel import Case
from daer_core.study import preparation
from daer_core.study.runs import split_by_fold
from daer_core.study.tables import list_baselines
from daer_core.task.method import fit_method, score_without_labels
from pipelines.execution.runtime import Runtime
from pipelines.store import artifacts
from pipelines.workspace.base import Workspace
from tests import shapes
from tests.workspaces import CHECKOUT, run_command

# A task on the categorical space with no overrides.
CHOICE_TASK = """
import numpy as np, pandas as pd, torch
from PIL import Image
from daer_core import CategoricalSpace, Dataset, EncoderDecoderModel, Task, TaskInfo

NAMES = ["red", "green", "blue"]

class ChannelReader(EncoderDecoderModel):
    def encode(self, photo):
        return {"colour": torch.tensor(photo.getpixel((0, 0))).float()}

    def predict(self, encoding, seeds, kind):
        return {"prediction": (seeds @ encoding["colour"])[:, None]}

class BrightestChannel(Task):
    info = TaskInfo("The brightest channel", "levels", 255)
    seed_space = CategoricalSpace(NAMES, "Which <channel> is brightest?")

    def load_dataset(self, source):
        return Dataset(self.seed_space.build_questions(pd.read_csv(source.root / "photos.csv")))

    def load_model(self, weights):
        return ChannelReader()

    def compute_loss(self, predictions, labels):
        return (predictions - labels).abs()[..., 0]

def write_study(directory, count):
    (directory / "answers").mkdir(parents=True)
    colours = np.random.default_rng(0).integers(256, size=(count, 3))
    table = pd.DataFrame({"photo": [f"{index}.png" for index in range(count)]})
    for name, colour in zip(table["photo"], colours.tolist()):
        Image.new("RGB", (4, 4), tuple(colour)).save(directory / name)
    gold = np.take(NAMES, colours.argmax(1))
    table.assign(gold=gold, label=colours.max(1)).to_csv(directory / "photos.csv")
    table.assign(choice=np.roll(gold, 1)).to_csv(directory / "answers/1.csv")
"""
USER_TASKS = {
    "tracking": (CHECKOUT / "examples/tracking.py").read_text(),
    "click_masks": (CHECKOUT / "examples/click_masks.py").read_text(),
    "choice": CHOICE_TASK,
}
PRESET_TASKS = ["demo viewpoint", "demo scene", "paper viewpoint", "paper scene"]
SMALL_MODELS = {"width": 16, "epochs": 1, "pretrained": False, "network": "test_resnet"}
SMALL_MODELS |= {
    "backbone": "pixels",
    "size": 16,
    "closer_look": None,
    "folds": "hashed",
    "count": 1,
}


def shrink_params(section):
    return {
        key: shrink_params(value) if isinstance(value, dict) else SMALL_MODELS.get(key, value)
        for key, value in section.items()
    }


def create_source(root):
    files = [file for file in root.rglob("*") if file.is_file()]
    return Source(root, {f.relative_to(root).as_posix(): compute_file_digest(f) for f in files})


class TaskRun:
    """The stages up to the response, called as plain functions."""

    def __init__(self, root, name):
        preset, _, name = name.rpartition(" ")
        if preset:
            section = yaml.safe_load((PRESETS / f"{preset}.yaml").read_text())["tasks"][name]
            params = {"preset": preset, "tasks": {name: shrink_params(section)}}
        elif name == "segmentation":
            shapes.write_study(root, 10)
            shapes.save_tiny_sam(root / "sam")
            params = {"preset": "cpu", "tasks": {name: shapes.TINY_PARAMS}}
        else:
            (root / "task.py").write_text(USER_TASKS[name])
            runpy.run_path(root / "task.py")["write_study"](root / name, 20)
            params = {"preset": "demo", "tasks": {name: {"file": "task.py"}}}
        (root / "params.yaml").write_text(yaml.safe_dump(params))
        workspace = Workspace(root)
        self.spec = workspace.params.scopes[name].spec
        self.task = task = Runtime(workspace).load_task(name)
        if preset:
            for path, content in task.simulate_data(
                DemoParams(training_photos=12, study_photos=12)
            ).items():
                artifacts.write_value(root / path, content)

        source = create_source(root / self.spec.dataset.name)
        prepared = preparation.prepare_dataset(task, source, None)
        questions, views = prepared.dataset.questions, prepared.views
        features = task.extract_features(views, source.root)
        if self.spec.is_end_to_end:
            features |= task.extract_crops(views, source.root)
        if task.task_params.has_closer_features:
            features |= task.extract_closer_features(views, source.root)
        self.view_count = len(views)
        self.evidence = Evidence(questions, features, prepared.dataset.metadata, root=source.root)
        if self.spec.crowd:
            crowd, study = create_source(root / self.spec.crowd.name), questions["split"] == STUDY
            self.study = task.load_study_seeds(crowd, questions[study], source.root)
        else:
            seeders = preparation.train_seeders(task, self.evidence, 0)
            self.study = preparation.predict_study_seeds(task, seeders, self.evidence)
        self.weights = preparation.train_task_model(task, self.evidence, 0)
        seeds = self.study.seeds if self.spec.response_reads_seeds else None
        self.cache = preparation.compute_responses(task, self.weights, self.evidence, seeds, True)
        self.lesson = preparation.build_lesson(
            self.evidence, self.cache.response, self.cache.loss, self.study.seeds
        )


@pytest.fixture(scope="module", params=[*PRESET_TASKS, "segmentation", *USER_TASKS])
def run(request, tmp_path_factory):
    return TaskRun(tmp_path_factory.mktemp("contract"), request.param)


def test_questions_are_distinct_and_features_have_a_row_for_each_crop(run):
    questions = run.evidence.questions
    assert questions["question"].is_unique
    assert not set(questions["photo"][questions["split"] == STUDY]) & set(
        questions["photo"][questions["split"] == TRAIN]
    )
    assert all(len(values) == run.view_count for values in run.evidence.features.values())
    assert len(run.task.get_labels(questions)) == len(questions)


def test_the_response_is_bounded_repeatable_and_gold_adds_no_error(run):
    lesson, loss = run.lesson, run.lesson.loss
    shape = (len(lesson.evidence), lesson.evidence.seed_count)
    assert all(values.shape[:2] == shape for values in run.cache.response.values())
    assert 0 <= loss.min() <= loss.max() <= run.task.info.max_loss
    gold = torch.tensor(lesson.questions["gold"].tolist())
    model = run.task.load_model(run.weights)
    response = run.task.compute_response(model, lesson.evidence, run.study.seeds)
    assert loss[range(len(gold)), gold].equal(response.gold_loss)
    assert run.task.find_incorrect_seeds(lesson).shape == shape
    assert np.isfinite(list(run.cache.quality.values())).all()
    torch.testing.assert_close(response.outputs, dict(run.cache.response), atol=0, rtol=0)
    predictions = run.cache.response["prediction"][:, 0]
    assert len(run.task.describe_predictions(predictions, run.evidence.metadata)) == shape[0]


def test_every_baseline_has_scores(run):
    columns = [*run.study.baselines, *run.task.create_learned_baselines()]
    if run.spec.has_exact_errors:
        columns += list(
            run.task.compute_exact_errors(run.weights, run.lesson.evidence, run.study.seeds)
        )
    baselines = list_baselines(run.task.info, run.cache.response)
    assert set(baselines) <= {*run.cache.response, *(c.removeprefix("score_") for c in columns)}
    assert set(run.spec.baselines) == set(run.task.info.baselines or ())


def test_the_prior_is_a_distribution_and_scores_are_within_the_maximum_loss(run):
    examples = run.lesson if run.spec.prior_reads_response else run.evidence
    fold, inner = run.lesson.questions["fold"].unique()[:2].tolist()
    weights = preparation.train_gold_prior(run.task, examples, [fold, inner], 0)
    training, scored = split_by_fold(run.lesson, fold)
    method = Counterfactual(run.task, {inner: weights})
    # The scorer caches only the entries that the prior declares.
    declared = {name: scored.evidence.response[name] for name in method.gold_prior.response_entries}
    scored = replace(scored, evidence=replace(scored.evidence, response=declared))
    gold = method.gold_prior.predict(weights, scored.evidence.anonymize_photos())["gold"]
    torch.testing.assert_close(
        gold[:, : method.space.candidate_count].exp().sum(1), torch.ones(len(gold))
    )
    fit_method(method, training)
    scores = score_without_labels(method, scored)
    assert 0 < scores.min() <= scores.max() < run.task.info.max_loss

    # One answer, kept as given, scores the same through fusion.
    is_first = ~scored.seeds["question"].duplicated().to_numpy()
    rows, seeds = scored.evidence.rows_of(scored.seeds[is_first]), scored.seeds["seed"][is_first]
    answers = torch.tensor(seeds.tolist())[:, None]
    priors = method.predict_priors(scored.evidence.take(rows).anonymize_photos())
    kept, repaired = method.decide(priors, answers, [answers >= 0], [False, True])
    assert kept.seed.tolist() == seeds.tolist()
    assert kept.score.tolist() == pytest.approx(scores[is_first], rel=1e-3, abs=1e-6)
    assert ((repaired.seed == kept.seed) | (repaired.seed < method.space.candidate_count)).all()
    assert ((repaired.value >= 0) & (repaired.value <= repaired.score)).all()


def test_answers_survive_a_round_trip_through_a_task_table(run, tmp_path):
    space, questions = run.task.seed_space, run.evidence.questions
    seeds = run.study.seeds.drop_duplicates("question").reset_index(drop=True)
    asked = questions.set_index("question").loc[seeds["question"]].reset_index()
    table = asked[["question", "photo"]].join(space.describe_questions(asked))
    table.join(seeds[list(space.seed_columns)]).to_csv(tmp_path / "answers.csv", index=False)

    given = space.read_answers(tmp_path / "answers.csv", space.answer_columns)
    given.rows["photo_id"] = space.resolve_photo_ids(given.rows["photo"], set(questions["photo"]))
    given.rows["size"] = [space.get_photo_size(run.evidence.root / path) for path in asked["path"]]
    parsed = space.parse_answers(given, questions)
    columns = ["kind", "left", "top", "right", "bottom"]
    assert parsed[columns].to_numpy().tolist() == asked[columns].to_numpy().tolist()
    assert parsed["seed"].tolist() == seeds["seed"].tolist()

    data = table.to_dict("records")[0]
    assert space.create_annotation_task(data, given.rows["size"][0])["data"].items() >= data.items()
    if config := space.get_labeling_config():
        assert ElementTree.fromstring(config).find("Image").get("value") == "$image"


def test_a_case_is_drawn(run):
    lesson = run.lesson.take(run.lesson.questions["question"] == run.study.seeds["question"][0])
    case = Case(
        lesson.evidence.photo(0),
        lesson.questions.to_dict("records")[0],
        lesson.seeds.to_dict("records"),
        lesson.evidence.metadata,
        lesson.evidence.response["prediction"][0].numpy(),
        lesson.loss[0].numpy(),
    )
    panel = run.task.seed_space.draw_case(case)
    assert panel.picture is not None
    assert panel.scale or any("gold" in line.name for line in panel.lines) or "gold" in panel.roles


def test_a_method_can_open_photos_but_cannot_read_their_paths(run):
    evidence = run.lesson.evidence
    blind = evidence.anonymize_photos().take([2, 1])
    assert blind.photo(0).tobytes() == evidence.photo(2).tobytes()
    assert not getattr(blind.photo(0), "filename", "")
    assert not {"gold", "class", "path", *run.task.label_columns} & set(blind.questions)
    cells = set(blind.questions.astype(str).to_numpy().ravel())
    assert not cells & {*evidence.questions["photo"], *evidence.questions["path"]}
    assert blind.root != evidence.root
    assert (
        evidence.anonymize_photos().questions["photo"].nunique()
        == evidence.questions["photo"].nunique()
    )


def test_declaring_the_graph_imports_no_task_code(tmp_path):
    shutil.copy(PRESETS / "demo.yaml", tmp_path / "params.yaml")
    with (tmp_path / "params.yaml").open("a") as file:
        file.write("  mine: {file: mine.py}\n")
    (tmp_path / "mine.py").write_text("raise SystemExit(1)")
    code = "import pathlib, sys, pipelines.workspace.base as w; w.Workspace(pathlib.Path()).steps; "
    code += "print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    assert run_command(tmp_path, sys.executable, "-c", code).stdout == "[]\n"
