"""The stages before any method: the data set, the task model, its response, and the seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from daer_core.data.arrays import pack_labels
from daer_core.data.dataset import (
    STUDY,
    TRAIN,
    Dataset,
    check_empty_folds,
    check_fold_overlap,
    count_splits,
    index_crops,
)
from daer_core.data.photos import BOX_COLUMNS
from daer_core.data.sources import Source
from daer_core.errors import DaerError
from daer_core.evidence import Evidence, Lesson
from daer_core.formats.score_tables import SCORE
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.lazy_tensors import LazyTensor, LazyTensors
from daer_core.nn.training import fork_rng
from daer_core.progress import track
from daer_core.task.answers import StudySeeds
from daer_core.task.base import Task
from daer_core.task.method import Seeds

_RESPONSE_BATCH_SIZE = 256
# No entry of a response can have this name.
_LOSS = "task loss"


@dataclass(frozen=True)
class PreparedDataset:
    """A data set with its crops numbered and its folds checked.

    Attributes:
        dataset: The questions, study first, each with its `view` and `fold`.
        views: A row for each distinct crop.
        photo_overlap: An error message if a photo is in two folds, or also in training.
        copy_overlap: The same, for photos with equal content.
        empty_folds: An error message if a fold has no photo.
    """

    dataset: Dataset
    views: pd.DataFrame
    photo_overlap: str | None
    copy_overlap: str | None
    empty_folds: str | None

    @property
    def study_views(self) -> pd.DataFrame:
        questions = self.dataset.questions
        return self.views.head(questions["view"][questions["split"] == STUDY].max() + 1)


@dataclass(frozen=True)
class ErrorCache:
    """The task model's `response` and `loss` under every seed, and its `quality` on the study."""

    response: LazyTensors
    loss: LazyTensor
    quality: dict[str, float]


def prepare_dataset(task: Task[Any], source: Source, crowd: Source | None) -> PreparedDataset:
    """Load the data set of `task` from `source`. `crowd` is read for published folds only."""
    dataset = task.load_dataset(source)
    questions = dataset.questions
    required = ["question", "photo", "path", *BOX_COLUMNS, "kind", "split", "class", "gold"]
    if missing := [name for name in required if name not in questions]:
        raise DaerError(f"{type(task).__name__}.load_dataset gave no column {', '.join(missing)}")
    if not (questions["split"] == STUDY).any():
        raise DaerError(f"{type(task).__name__}.load_dataset gave no {STUDY} questions")
    if task.task_params.has_published_folds:
        questions = task.assign_published_folds(questions, crowd)
    questions, views = index_crops(pack_labels(questions), source)
    counts = dataset.counts | count_splits(questions) | {"crops": len(views)}
    return PreparedDataset(
        Dataset(questions, counts, dataset.metadata),
        views,
        photo_overlap=check_fold_overlap(questions, questions["photo"]),
        copy_overlap=check_fold_overlap(questions, questions["path"].map(source.digests)),
        empty_folds=check_empty_folds(questions),
    )


def select_split(evidence: Evidence, split: str) -> Evidence:
    """Return the questions of `evidence` that are in `split`."""
    return evidence.take(evidence.questions["split"] == split)


def train_task_model(task: Task[Any], evidence: Evidence, random_seed: int) -> Tensors:
    """Return the weights of the task model, trained on the training list of `evidence`."""
    with fork_rng(random_seed, "task model"):
        return task.train_model(select_split(evidence, TRAIN))


def compute_responses(
    task: Task[Any], weights: Tensors, evidence: Evidence, seeds: Seeds | None, study_only: bool
) -> ErrorCache:
    """Run the task model on every seed. The results wait in temporary files.

    Args:
        task: The task.
        weights: The task model's weights.
        evidence: All questions, study first.
        seeds: The study's seeds, if `TaskSpec.response_reads_seeds` is set.
        study_only: Whether to leave out the training list.
    """
    study, model = select_split(evidence, STUDY), task.load_model(weights)
    evidence, gold_losses = study if study_only else evidence, []
    # Sampled seeds get columns that depend on all questions' answers, so those are one batch.
    step = _RESPONSE_BATCH_SIZE if task.seed_space.is_enumerable else len(evidence)

    def compute_batch(start: int) -> Tensors:
        batch = evidence.take(range(len(evidence))[start : start + step])
        response = task.compute_response(
            model, batch, _create_empty_seeds() if seeds is None else seeds
        )
        gold_losses.append(response.gold_loss.cpu())
        return response.outputs | {_LOSS: response.loss}

    starts = track(range(0, len(evidence), step), "responses")
    stored = LazyTensors.concatenate(map(compute_batch, starts))
    loss = stored.entries.pop(_LOSS)
    return ErrorCache(stored, loss, task.summarize_quality(torch.cat(gold_losses)[: len(study)]))


def train_seeders(task: Task[Any], evidence: Evidence, random_seed: int) -> Tensors:
    """Return the weights of the seeding models, trained on `evidence` outside the study."""
    examples = evidence.take(evidence.questions["split"] != STUDY)
    with fork_rng(random_seed, "seeders"):
        return task.create_seeder().fit(examples)


def predict_study_seeds(task: Task[Any], weights: Tensors, evidence: Evidence) -> StudySeeds:
    """Return the seed of each seeding model in `weights` for each study question."""
    study = select_split(evidence, STUDY)
    seeds = task.create_seeder().predict(weights, study.drop_labels())
    gold = seeds["question"].map(study.questions.set_index("question")["gold"])
    accuracy = (seeds["seed"] == gold).groupby(seeds["seeder"]).mean()
    quality = {
        "seeder_accuracy": float(accuracy.mean()),
        "worst_seeder_accuracy": float(accuracy.min()),
    }
    baselines = seeds.filter(like=SCORE)
    return StudySeeds(seeds.drop(columns=baselines.columns), baselines, quality=quality)


def build_lesson(
    evidence: Evidence,
    response: Mapping[str, Tensor],
    loss: Tensor | LazyTensor,
    seeds: Seeds | None = None,
) -> Lesson:
    """Join the first questions of `evidence`, which have a `response` and `loss`, to `seeds`."""
    answered = replace(evidence.take(range(len(loss))), response=response)
    return Lesson(answered, loss, _create_empty_seeds() if seeds is None else seeds)


def train_base_prior(task: Task[Any], evidence: Evidence, random_seed: int) -> Tensors:
    """Return the weights of a gold prior that has seen only the training list of `evidence`."""
    examples = evidence.take(evidence.questions["split"] != STUDY)
    if not len(examples):
        return {}
    with fork_rng(random_seed, "base prior"):
        return task.create_gold_prior().fit(_build_lesson_without_response(examples))


def train_gold_prior(
    task: Task[Any],
    examples: Lesson | Evidence,
    unseen_folds: Sequence[int],
    random_seed: int,
    experts: Lesson | None = None,
    base_weights: Tensors | None = None,
) -> Tensors:
    """Return the weights of a gold prior that has seen no study photo of `unseen_folds`.

    `examples` is a `Lesson` if `TaskSpec.prior_reads_response` is set. The questions that `experts`
    settled join them, except those of `unseen_folds`. `base_weights` are from `train_base_prior`.
    """
    if isinstance(examples, Evidence):
        examples = _build_lesson_without_response(examples)
    prior, questions = task.create_gold_prior(), examples.questions
    is_unseen = (questions["split"] == STUDY) & questions["fold"].isin(unseen_folds)
    with fork_rng(random_seed, "belief", *unseen_folds):
        seen = examples.take(~is_unseen)
        if experts:
            seen = _append_examples(
                seen, experts.take(~experts.questions["fold"].isin(unseen_folds))
            )
        weights = prior.fine_tune(base_weights, seen) if base_weights else prior.fit(seen)
        unseen = examples.evidence.take(is_unseen).drop_labels()
        return weights | prior.precompute_predictions(weights, unseen)


def _build_lesson_without_response(examples: Evidence) -> Lesson:
    return build_lesson(examples, {}, torch.empty(len(examples), 0))


def _append_examples(examples: Lesson, others: Lesson) -> Lesson:
    first, second = examples.evidence, others.evidence
    view_count = max(map(len, first.features.values()), default=0)
    features = {}
    for name, values in first.features.items():
        # Some features have rows for the study alone.
        padding = values.new_zeros(view_count - len(values), *values.shape[1:])
        features[name] = torch.cat([values, padding, second.features[name].to(values.device)])
    response = {
        name: torch.cat([first.response[name].cpu(), second.response[name].cpu()]).to(
            get_current_device()
        )
        for name in first.response
        if name in second.response
    }
    questions = second.questions.assign(view=second.questions["view"] + view_count)
    questions = pd.concat([first.questions, questions], ignore_index=True)
    loss = torch.cat(
        [examples.loss, others.loss[:, : examples.loss.shape[1]].to(examples.loss.device)]
    )
    return Lesson(Evidence(questions, features, first.metadata, response), loss, examples.seeds)


def _create_empty_seeds() -> Seeds:
    return pd.DataFrame({"question": pd.Series(dtype="str"), "seed": pd.Series(dtype="int64")})
