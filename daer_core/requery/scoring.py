"""Scores and predictions for a batch's seeds. Nothing is trained, and nothing is encoded twice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from daer_core.data.dataset import STUDY, UNLABELED_COLUMNS
from daer_core.data.frames import concat_nonempty, is_in
from daer_core.data.hashing import hash_ids
from daer_core.data.photos import BOX_COLUMNS
from daer_core.evidence import Evidence, column
from daer_core.formats import answers
from daer_core.formats.score_tables import ERROR
from daer_core.methods.counterfactual import Counterfactual
from daer_core.nn.devices import Tensors
from daer_core.requery.annotators import compute_outlier_scales
from daer_core.requery.cache import RowCache, get_or_compute_rows
from daer_core.requery.estimates import (
    PREDICTED,
    Assessment,
    select_fused_marks,
)
from daer_core.requery.fusion import fuse_marks
from daer_core.task.base import Task
from daer_core.task.model import TaskModel

_QUESTION_BATCH_SIZE = 2048
# A batch has fewer questions if their features would exceed this.
_MAX_BATCH_BYTES = 2**29
_VIEW_COLUMNS = ["digest", *BOX_COLUMNS]


class ErrorMap(NamedTuple):
    """For each candidate seed, the prediction and its additional error, measured or expected."""

    prediction: NDArray[Any]
    errors: NDArray[np.floating[Any]]
    is_measured: bool


@dataclass(frozen=True)
class TrainedTask:
    """The trained models of a task.

    Attributes:
        task: The task.
        dataset: The data set's questions with their labels, and their stored response.
        views: The data set's crops.
        feature_sets: The stored features of those crops, by stage.
        model_weights: The task model's weights.
        methods: The method for each fold, which never saw that fold's photos.
        seeder_weights: The seeding models' weights, if they gave the study's seeds.
        caches: For each feature set and for `response`, where new rows are kept.
    """

    task: Task[Any]
    dataset: Evidence
    views: pd.DataFrame
    feature_sets: Mapping[str, Tensors]
    model_weights: Tensors
    methods: Mapping[int, Counterfactual]
    seeder_weights: Tensors | None
    caches: Mapping[str, RowCache]

    def assess(self, marks: pd.DataFrame, history: pd.DataFrame, repair: bool) -> Assessment:
        """Score each of the `marks` that has no `score` yet, and fuse each question's.

        Args:
            marks: As an `Assessor` takes them, with their photos' `file` and `digest`.
            history: As an `Assessor` takes it.
            repair: Whether a seed that nobody gave may replace the answers.
        """
        ordered = marks.sort_values(["fold", "digest", "question"], kind="stable")
        tensors = [tensor for stored in self.feature_sets.values() for tensor in stored.values()]
        row_bytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors)
        size = min(_QUESTION_BATCH_SIZE, 1 + _MAX_BATCH_BYTES // max(1, row_bytes))
        batches = ordered.groupby(pd.factorize(ordered["question"])[0] // size)
        parts = []
        for _, batch in batches:
            parts.append(self._assess_batch(batch, history[history["annotator"] != ""], repair))
            history = concat_nonempty(history, select_fused_marks(parts[-1].marks))
        scored = pd.concat([part.marks for part in parts]).sort_index()
        return Assessment(scored, concat_nonempty(*(part.estimates for part in parts)))

    def compute_error_map(self, question: pd.DataFrame) -> ErrorMap:
        """Return the error map of a one-row `question`. The seed space must be enumerable."""
        evidence = self.load_evidence(question)
        predictions = evidence.response["prediction"]
        if question["question"].item() in self._questions_by_id.index:
            seeds = torch.arange(evidence.seed_count)[None]
            errors = self._measure_errors(evidence, question, seeds)[0]
            return ErrorMap(predictions[0].numpy(), errors.numpy(), is_measured=True)
        # Each score sums over all candidates, so an anchor's stands for its neighbours'.
        anchors, groups = self.task.seed_space.group_candidates()
        anchor_seeds = pd.DataFrame({"question": question["question"].item(), "seed": anchors})
        method = self._select_method(int(question["fold"].item()), by_person=True)
        scores = method.score(evidence, anchor_seeds).cpu()
        return ErrorMap(predictions[0].numpy(), scores[groups].numpy(), is_measured=False)

    def load_evidence(self, questions: pd.DataFrame) -> Evidence:
        """Return the features and response of `questions`, which have `file` and `digest`.

        The seed space must be enumerable.
        """
        evidence = self._load_features(questions)
        return replace(evidence, response=self._load_response(evidence))

    @cached_property
    def _model(self) -> TaskModel:
        return self.task.load_model(self.model_weights)

    @cached_property
    def _questions_by_id(self) -> pd.DataFrame:
        return self.dataset.questions.set_index("question")

    @cached_property
    def _rows_by_view(self) -> dict[str, int]:
        return dict(zip(_hash_views(self.views), self.views.index, strict=True))

    def _select_method(self, fold: int, by_person: bool) -> Counterfactual:
        """A study of a model's seeds says nothing of how people err."""
        is_unfitted = by_person and self.seeder_weights is not None
        return self.methods[fold].reset_noise_model() if is_unfitted else self.methods[fold]

    def _assess_batch(self, marks: pd.DataFrame, history: pd.DataFrame, repair: bool) -> Assessment:
        space, evidence = self.task.seed_space, self._load_features(marks)
        is_seed = marks["state"] == answers.SEED
        seeds = self._fill_model_seeds(marks[is_seed], evidence)
        seeds["seed"] = space.index_seeds(seeds)
        excess = None
        if space.is_enumerable:
            evidence = replace(evidence, response=self._load_response(evidence))
        else:
            response = self.task.compute_response(self._model, self._add_labels(evidence), seeds)
            evidence = replace(evidence, response=response.outputs)
            excess = (response.loss - response.gold_loss[:, None]).clamp(min=0)

        questions, fused, groups = evidence.questions, select_fused_marks(seeds), []
        by_person = is_in(questions["question"], fused["question"][~fused["by_model"]])
        # Fusing a question's only answer gives its score too, unless its annotator has a weight.
        is_lone = ~seeds.duplicated("question", keep=False) & (seeds["annotator"] == "")
        is_due = seeds["score"].isna() & (~is_lone | seeds["is_expert"])
        for (fold, has_person), members in questions.groupby(["fold", by_person]):
            group = evidence.take(members.index)
            priors = self.methods[int(str(fold))].predict_priors(group)
            groups.append((int(str(fold)), bool(has_person), group, priors))
            new = seeds[is_in(seeds["question"], members["question"]) & is_due]
            for by_model, rows in new.groupby("by_model"):
                method = self._select_method(int(str(fold)), not by_model)
                cells = priors, group.rows_of(rows), column(rows, "seed").long()
                seeds.loc[rows.index, "score"] = method.score_answers(*cells).cpu().numpy()
                if (rows["annotator"] != "").any():
                    ratios = method.compute_outlier_ratios(*cells)
                    seeds.loc[rows.index, "outlier_ratio"] = ratios.cpu().numpy()

        scales = compute_outlier_scales(concat_nonempty(history, select_fused_marks(seeds)))
        scored, choices = concat_nonempty(marks[~is_seed], seeds), []
        for fold, has_person, group, priors in groups:
            own = scored[is_in(scored["question"], group.questions["question"])]
            method = self._select_method(fold, has_person)
            table = fuse_marks(method, group, priors, own, repair, scales)
            if self.seeder_weights is not None and not has_person:
                # The next answer is a person's, and not another model's.
                table["value"] = table["score"]
            choices.append(table)
        estimates = concat_nonempty(*choices)
        lone_scores = estimates.pop("unrepaired_score").set_axis(estimates["question"])
        seeds["score"] = seeds["score"].fillna(seeds["question"].map(lone_scores))
        estimates["expert_distance"] = self._compare_with_experts(evidence, estimates, seeds)

        def describe_outputs(table: pd.DataFrame) -> pd.DataFrame:
            cells = evidence.rows_of(table).cpu(), column(table, "seed").long().cpu()
            errors = (
                self._look_up_errors(evidence, table) if excess is None else excess[cells].numpy()
            )
            outputs = evidence.response["prediction"][cells]
            predictions = self.task.describe_predictions(outputs, evidence.metadata)
            table = table.drop(columns=table.filter(regex=f"^{PREDICTED}").columns)
            table = table.assign(**{ERROR: np.asarray(errors, float)})
            return table.join(predictions.set_axis(table.index).add_prefix(PREDICTED))

        seeds, estimates = (
            describe_outputs(table) if len(table) else table for table in (seeds, estimates)
        )
        return Assessment(seeds, estimates.rename(columns={"seed": "used_seed"}))

    def _compare_with_experts(
        self, evidence: Evidence, estimates: pd.DataFrame, seeds: pd.DataFrame
    ) -> "pd.Series[float]":
        if not seeds["is_expert"].any():
            return pd.Series(np.nan, estimates.index)
        experts = seeds[seeds["is_expert"]].sort_index().drop_duplicates("question", keep="last")
        expert_seeds = experts.set_index("question")["seed"].rename("seed_expert")
        pairs = estimates.join(expert_seeds, "question", "inner")
        if pairs.empty:
            return pd.Series(np.nan, estimates.index)
        outputs, rows = evidence.response["prediction"], evidence.rows_of(pairs).cpu()
        ends = (outputs[rows, column(pairs, name).long().cpu()] for name in ("seed", "seed_expert"))
        distances = self.task.compute_distances(*ends)
        return pd.Series(np.nan if distances is None else distances.double().numpy(), pairs.index)

    def _load_features(self, seeds: pd.DataFrame) -> Evidence:
        questions = seeds.drop_duplicates("question").reset_index(drop=True)
        questions["view"], keys = pd.factorize(pd.Series(_hash_views(questions)))
        views = questions.drop_duplicates("view")[[*_VIEW_COLUMNS, "file"]]
        views = views.rename(columns={"file": "path"})
        stored_rows = pd.Series([self._rows_by_view.get(key, -1) for key in keys])

        extractors = {
            "features": self.task.extract_features,
            "closer_features": self.task.extract_closer_features,
            "crops": self.task.extract_crops,
        }

        def load_feature_set(name: str) -> Tensors:
            return get_or_compute_rows(
                self.feature_sets[name],
                stored_rows.tolist(),
                keys.tolist(),
                self.caches[name],
                lambda missing: extractors[name](views.iloc[missing], Path()),
            )

        features = {k: v for stored in self.feature_sets.values() for k, v in stored.items()}
        # Where every crop is stored, the questions point to those rows, and nothing is copied.
        if stored_rows.between(0, min(map(len, features.values()), default=0) - 1).all():
            questions["view"] = stored_rows.to_numpy()[questions["view"]]
        else:
            for name, stored in self.feature_sets.items():
                features |= load_feature_set(name) if stored else {}
        questions = questions.assign(photo=questions["photo_id"], path=questions["file"])
        return Evidence(
            questions.assign(split="batch"), features, self.dataset.metadata
        ).drop_labels()

    def _fill_model_seeds(self, seeds: pd.DataFrame, evidence: Evidence) -> pd.DataFrame:
        seeds = seeds.copy()
        if self.seeder_weights is not None and seeds["by_model"].any():
            predicted = self.task.create_seeder().predict(self.seeder_weights, evidence)
            predicted = predicted.drop_duplicates("question").set_index("question")
            for name in predicted.columns.intersection(seeds.columns):
                values = seeds["question"].map(predicted[name])
                seeds[name] = seeds[name].mask(seeds["by_model"], values)
        return seeds

    def _load_response(self, evidence: Evidence) -> Tensors:
        # Responses on the training list, where there are any, are not the task model's own.
        known = self.dataset.questions
        study = pd.Index(known["question"][known["split"] == STUDY])
        entries = self.task.create_gold_prior().response_entries

        def compute_response(rows: list[int]) -> Tensors:
            inputs = evidence.take(rows), self.task.seed_space.candidates
            if entries == ("prediction",):
                return {"prediction": self._model.compute_predictions(*inputs)}
            return self._model.respond(*inputs)

        return get_or_compute_rows(
            self.dataset.lazy_response.select(*entries),
            study.get_indexer(pd.Index(evidence.questions["question"])).tolist(),
            evidence.questions["question"].tolist(),
            self.caches["response"],
            compute_response,
        )

    def _add_labels(self, evidence: Evidence) -> Evidence:
        """Questions outside the data set get NaN for gold and labels."""
        labels = self._questions_by_id.drop(columns=UNLABELED_COLUMNS, errors="ignore")
        return replace(evidence, questions=evidence.questions.join(labels, on="question"))

    def _look_up_errors(self, evidence: Evidence, seeds: pd.DataFrame) -> "pd.Series[float]":
        labeled = seeds[is_in(seeds["question"], self._questions_by_id.index)]
        if labeled.empty:
            return pd.Series(np.nan, seeds.index)
        errors = self._measure_errors(evidence, labeled, column(labeled, ["seed"]))
        return pd.Series(errors[:, 0].double().numpy(), labeled.index).reindex(seeds.index)

    def _measure_errors(self, evidence: Evidence, rows: pd.DataFrame, seeds: Tensor) -> Tensor:
        """The additional errors of `seeds` [rows, seeds], on questions of the data set."""
        questions = self._questions_by_id.loc[rows["question"]]
        columns = torch.cat([column(questions, ["gold"]).cpu(), seeds.cpu()], dim=1)
        predictions = evidence.response["prediction"][
            evidence.rows_of(rows).cpu()[:, None], columns
        ]
        loss = self.task.evaluate_predictions(predictions, questions)
        return (loss[:, 1:] - loss[:, :1]).clamp(min=0)


def _hash_views(rows: pd.DataFrame) -> list[str]:
    return hash_ids("v", *(rows[name] for name in _VIEW_COLUMNS))
