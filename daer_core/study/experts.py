"""Experts' answers as examples for the gold priors and the noise model.

An expert gives the gold seed and no label, so the task model's prediction under that seed stands
in for the label.
"""

from dataclasses import replace

import torch

from daer_core.data.dataset import EXPERT
from daer_core.data.frames import is_in
from daer_core.errors import DaerError
from daer_core.evidence import Lesson, column
from daer_core.formats import answers
from daer_core.nn.devices import fetch_rows
from daer_core.requery.assessment import attach_files
from daer_core.requery.log import AnswerLog
from daer_core.requery.matching import ImageIndex
from daer_core.requery.scoring import TrainedTask
from daer_core.requery.state import FINAL, compute_state


def build_expert_lesson(
    models: TrainedTask, log: AnswerLog, index: ImageIndex, is_study_by_model: bool
) -> Lesson:
    """Return the questions of `log` that an expert settled and that the data set lacks.

    Args:
        models: Their features and task model are used.
        log: The task's log, up to the record that `refit` names.
        index: Finds the photos.
        is_study_by_model: Whether the noise model describes a seeding model, or people. The
            lesson has the seeds of that kind.
    """
    task = models.task
    if (
        not task.seed_space.is_enumerable
        or len(task.label_columns) != models.dataset.response["prediction"].shape[2:].numel()
    ):
        raise DaerError(
            "`refit` needs a task whose seeds are fixed candidates, and whose labels are columns "
            "of numbers like its predictions; add the photos to the study instead"
        )
    state = compute_state(log).reset_index()
    settled = state[
        (state["status"] == FINAL) & ~is_in(state["question"], index.questions["question"])
    ]
    if settled.empty:
        raise DaerError("`refit` finds no expert's answer on a question outside the data set")
    evidence = models.load_evidence(attach_files(settled, task.seed_space, index, is_required=True))

    gold = evidence.questions["question"].map(settled.set_index("question")["seed"]).astype("int64")
    questions = evidence.questions.assign(gold=gold, split=EXPERT).drop(columns="path")
    outputs = evidence.response["prediction"]
    labels = fetch_rows(outputs, torch.arange(len(gold)), column(questions, "gold")).cpu()
    labels = labels.view(len(gold), -1)
    questions[list(task.label_columns)] = (
        labels if labels.is_floating_point() else labels.long()
    ).numpy()

    seeds = log.get_current_answers()
    seeds = seeds[(seeds["state"] == answers.SEED) & ~seeds["is_expert"]]
    seeds = seeds[
        is_in(seeds["question"], questions["question"]) & (seeds["by_model"] == is_study_by_model)
    ]
    return Lesson(
        replace(evidence, questions=questions),
        task.evaluate_predictions(outputs, questions),
        seeds[["question", "seed"]].reset_index(drop=True),
    )
