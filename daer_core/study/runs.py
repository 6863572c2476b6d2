"""One run of a learned method: fit it on some questions, and score the seeds of the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from daer_core.data.dataset import STUDY
from daer_core.evaluation.metrics import Floats
from daer_core.evidence import Evidence, Lesson
from daer_core.formats.score_tables import SCORE
from daer_core.methods.counterfactual import Counterfactual
from daer_core.methods.daer import Daer, SeedPool
from daer_core.methods.prior_rivals import DaerWithPrior, ExpectedDistance, PriorAlone
from daer_core.nn.devices import Tensors
from daer_core.nn.training import fork_rng
from daer_core.params import PLANNING_METHOD
from daer_core.task.base import Task
from daer_core.task.method import (
    VARIANTS,
    Method,
    enumerate_seeds,
    fit_method,
    score_without_labels,
)

_EXAMPLE_PHOTO_COUNT = 3


@dataclass(frozen=True)
class RunResult:
    """What one fold or repeat gives.

    Attributes:
        scores: `score_<method>` by the `row` of the seed in the study, and the `repeat`, if the
            scores do not serve every repeat.
        weights: What was learned.
        counts: Figures to display, by description.
        example_scores: The score of every candidate seed for a few questions, if requested.
    """

    scores: pd.DataFrame
    weights: Tensors = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    example_scores: pd.DataFrame | None = None


@dataclass(frozen=True)
class Run:
    """The scored `fold` (None for the whole study), the `repeat`, and the workspace's seed."""

    fold: int | None
    repeat: int
    random_seed: int


def split_by_fold(lesson: Lesson, fold: int | None) -> tuple[Lesson, Lesson]:
    """Split `lesson` into what a run learns from, and what it scores.

    A `fold` is scored after learning from the other folds; with None, the whole study is scored
    after learning from the training list.
    """
    is_study = lesson.questions["split"] == STUDY
    if fold is None:
        return lesson.take(~is_study), lesson.take(is_study)
    is_in_fold = lesson.questions["fold"] == fold
    return lesson.take(is_study & ~is_in_fold), lesson.take(is_study & is_in_fold)


def run_rejectors(
    task: Task[Any], lesson: Lesson, run: Run, model_weights: Tensors, training_list: Evidence
) -> RunResult:
    """Fit and score DAER, its ablations and the learned baselines. The first run gives examples.

    Args:
        task: The task.
        lesson: All questions that have a response.
        run: The fold and repeat.
        model_weights: For `Task.create_rejector`.
        training_list: For `Task.create_rejector`.
    """
    training, scored = split_by_fold(lesson, run.fold)
    counts = {"training questions": len(training.evidence), "seeds scored": len(scored.seeds)}
    scores: dict[str, Floats] = {}
    weights: Tensors = {}
    pools: list[SeedPool] = []
    examples = None
    for variant in VARIANTS:
        method = task.create_rejector(variant, model_weights, training_list)
        method = method or Daer(task, variant, pools)
        with fork_rng(run.random_seed, "rejector", run.fold, run.repeat):
            fit_method(method, training)
        scores[variant] = score_without_labels(method, scored)
        weights |= method.get_weights()
        counts[f"{variant}: epoch kept"] = method.training_result.kept_epoch
        if variant == "daer" and run.repeat == 0 and run.fold in (0, None):
            examples = score_examples(method, split_by_fold(lesson, 0)[1])
    for name, baseline in task.create_learned_baselines().items():
        with fork_rng(run.random_seed, name, run.fold, run.repeat):
            fit_method(baseline, training)
        scores[name] = score_without_labels(baseline, scored)
    return RunResult(_tabulate_scores(scored, scores, run.repeat), weights, counts, examples)


def run_counterfactual(
    task: Task[Any],
    lesson: Lesson,
    fold: int,
    prior_weights: Mapping[int, Tensors],
    experts: Lesson | None = None,
) -> RunResult:
    """Fit the counterfactual method on the other folds of `lesson`, and score `fold`.

    `Counterfactual` takes `prior_weights` and `experts`. Fold 0 also gives example scores.
    """
    training, scored = split_by_fold(lesson, fold)
    method = Counterfactual(task, prior_weights, experts)
    fit_method(method, training)
    return RunResult(
        _tabulate_scores(scored, {PLANNING_METHOD: score_without_labels(method, scored)}, None),
        method.get_weights(),
        {"seeds learned from": len(training.seeds), "seeds scored": len(scored.seeds)},
        score_examples(method, scored) if fold == 0 else None,
    )


def run_prior_rivals(
    task: Task[Any], lesson: Lesson, run: Run, method: Counterfactual, has_daer_inputs: bool
) -> RunResult:
    """Score one fold of `lesson` by the rivals that read the priors of its fitted `method`.

    DAER with the prior is among them if the task `has_daer_inputs`, and no rejector of its own.
    """
    training, scored = split_by_fold(lesson, run.fold)
    rivals = {"prior_alone": PriorAlone(method), "expected_distance": ExpectedDistance(method)}
    if has_daer_inputs:
        rivals["daer_with_prior"] = DaerWithPrior(task, method)
        with fork_rng(run.random_seed, "rejector", run.fold, run.repeat):
            fit_method(rivals["daer_with_prior"], training)
    scores = {name: score_without_labels(rival, scored) for name, rival in rivals.items()}
    return RunResult(_tabulate_scores(scored, scores, None))


def run_method(method: Method, name: str, lesson: Lesson, run: Run) -> RunResult:
    """Fit a user's `method` for one `run` on `lesson`, and return its scores under `name`."""
    training, scored = split_by_fold(lesson, run.fold)
    with fork_rng(run.random_seed, name, run.fold, run.repeat):
        fit_method(method, training)
        scores = {name: score_without_labels(method, scored)}
    table = _tabulate_scores(scored, scores, run.repeat)
    return RunResult(table, counts={"seeds scored": len(scored.seeds)})


def score_examples(method: Method, lesson: Lesson) -> pd.DataFrame:
    """Score every candidate by `method`, on the photos of `lesson` where the seed matters most."""
    spreads = (batch.compute_additional_errors().std(1) for batch in lesson.split_batches())
    spread = torch.cat([torch.zeros(0), *(part.cpu() for part in spreads)]).numpy()
    ranked = lesson.questions.assign(spread=spread).sort_values("spread", kind="stable")
    examples = lesson.take(
        ranked.drop_duplicates("photo", keep="last").index[-_EXAMPLE_PHOTO_COUNT:]
    )
    seeds = enumerate_seeds(examples.evidence)
    return seeds.assign(score=score_without_labels(method, replace(examples, seeds=seeds)))


def _tabulate_scores(
    scored: Lesson, scores: Mapping[str, Floats], repeat: int | None
) -> pd.DataFrame:
    table = pd.DataFrame({SCORE + name: values for name, values in scores.items()})
    table["row"] = scored.seeds.index
    return table if repeat is None else table.assign(repeat=repeat)
