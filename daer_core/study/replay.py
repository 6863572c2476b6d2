"""Replays of the study: what each rule would use after buying each number of answers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from daer_core.data.dataset import STUDY
from daer_core.evaluation.policies import BEST_SCORED, FUSED, LATEST, MAX_ANSWER_COUNT, REPAIRED
from daer_core.evidence import Lesson, column
from daer_core.formats.score_tables import ERROR, SCORE
from daer_core.methods.counterfactual import Counterfactual, select_best_marks
from daer_core.methods.fusion import NO_ANSWER, pad_answers
from daer_core.nn.devices import fetch_rows, get_current_device
from daer_core.nn.training import fork_rng
from daer_core.params import PLANNING_METHOD
from daer_core.study.repeats import RepeatSimulator
from daer_core.task.base import Task

# A rule's name, the answers bought, and the columns of its result for each question.
_Outcome = tuple[str, int, Mapping[str, Tensor]]


def replay_study(
    task: Task[Any],
    lesson: Lesson,
    scores: pd.DataFrame,
    methods: Mapping[int, Counterfactual],
    random_seed: int,
) -> pd.DataFrame:
    """Return the table that `evaluation/policies.py` describes, out of fold.

    Args:
        task: The task.
        lesson: All questions that have a response, and the study's seeds.
        scores: DAER's and the counterfactual score, for each row of `lesson.seeds`.
        methods: For each fold, the method that never saw it.
        random_seed: For the order of the real answers, and for the simulated ones.
    """
    seeds = lesson.seeds.join(scores.set_axis(lesson.seeds.index))
    seeds = seeds.rename(columns={SCORE + PLANNING_METHOD: "score"})
    # In random order, since the paper's pairing looks at gold.
    seeds = select_best_marks(seeds).sample(frac=1, random_state=random_seed % 2**32)
    seeds = seeds.groupby("question").head(MAX_ANSWER_COUNT)
    is_answered = (lesson.questions["split"] == STUDY) & lesson.questions["question"].isin(
        seeds["question"]
    )
    questions = lesson.questions[is_answered]
    rows = torch.from_numpy(
        pd.Index(questions["question"]).get_indexer(pd.Index(seeds["question"]))
    )
    real = pad_answers(rows, column(seeds, "seed").cpu(), len(questions), MAX_ANSWER_COUNT)
    golds, space = column(questions, "gold").cpu(), task.seed_space
    daer_scores = seeds.drop_duplicates("question").set_index("question")[SCORE + "daer"]

    tables = []
    for fold, method in methods.items():
        is_in_fold = torch.tensor((questions["fold"] == fold).to_numpy())
        if not is_in_fold.any():
            continue
        answers = real[is_in_fold]
        if space.is_enumerable and not is_in_fold.all():
            simulator = RepeatSimulator.fit(space, golds[~is_in_fold], real[~is_in_fold])
            with fork_rng(random_seed, "repeats", fold):
                answers = simulator.fill_answers(golds[is_in_fold], answers)
        scored = lesson.take(is_answered & (lesson.questions["fold"] == fold))
        real_counts = (real[is_in_fold] != NO_ANSWER).sum(1).numpy()
        for batch in scored.evidence.split_rows():
            given = answers[batch.start : batch.stop].to(get_current_device())
            table = replay_answers(task, scored.take(batch), method, given)
            tables.append(table.assign(real_count=real_counts[batch.start + table.index]))
    table = pd.concat(tables, ignore_index=True)
    is_first = (table["rule"] == LATEST) & (table["answer_count"] == 1)
    return table.assign(score=table["score"].mask(is_first, table["question"].map(daer_scores)))


def replay_answers(
    task: Task[Any], lesson: Lesson, method: Counterfactual, answers: Tensor
) -> pd.DataFrame:
    """Apply each rule to the first 0, 1, ... of the padded `answers` to `lesson`'s questions.

    Returns:
        A row for each rule, count and question that has that many answers, indexed by the
        question's row in `lesson`.
    """
    rows = torch.arange(len(answers), device=answers.device)
    golds = column(lesson.questions, "gold")
    gold_loss = fetch_rows(lesson.loss, rows, golds)
    counts = (answers != NO_ANSWER).sum(1).cpu().numpy()
    tables = []
    for rule, count, columns in _apply_rules(task, lesson, method, answers):
        loss = columns.get("task_loss")
        loss = fetch_rows(lesson.loss, rows, columns["seed"]) if loss is None else loss
        values = {**columns, "task_loss": loss, ERROR: (loss - gold_loss).clamp(min=0)}
        if rule in (FUSED, REPAIRED) and task.seed_space.is_enumerable:
            ends = (
                fetch_rows(lesson.evidence.response["prediction"], rows, c)
                for c in (columns["seed"], golds)
            )
            distances = task.compute_distances(*ends)
            values |= {} if distances is None else {"distance": distances}
        table = lesson.questions[["question", "photo", "fold"]].assign(
            rule=rule, answer_count=count, **{n: v.cpu().numpy() for n, v in values.items()}
        )
        tables.append(table[counts >= count])
    return pd.concat(tables).astype({"task_loss": np.float64, ERROR: np.float64})


def _apply_rules(
    task: Task[Any], lesson: Lesson, method: Counterfactual, answers: Tensor
) -> Iterator[_Outcome]:
    evidence, width = lesson.evidence.anonymize_photos(), answers.shape[1]
    positions = torch.arange(width, device=answers.device).expand_as(answers)
    prefixes = [positions < count for count in range(width + 1)]
    priors = method.predict_priors(evidence)
    decisions = iter(method.decide(priors, answers, prefixes, repair=[True, False]))
    for count in range(width + 1):
        for rule, decision in zip((REPAIRED, FUSED), decisions, strict=False):
            yield (
                rule,
                count,
                {"seed": decision.seed, "score": decision.score, "value": decision.value},
            )

    # A question with fewer answers repeats its first here, and those rows are dropped later.
    seeds = answers.where(answers != NO_ANSWER, answers[:, :1])
    rows = torch.arange(len(seeds), device=seeds.device).repeat_interleave(width)
    scores = method.score_answers(priors, rows, seeds.flatten()).view_as(seeds)
    for count in range(1, width + 1):
        yield LATEST, count, {"seed": seeds[:, count - 1]}
        score, best = scores[:, :count].min(1, keepdim=True)
        yield BEST_SCORED, count, {"seed": seeds.gather(1, best)[:, 0], "score": score[:, 0]}
        for rule, predictions in task.aggregate_answers(evidence, seeds[:, :count]).items():
            loss = task.evaluate_predictions(predictions[:, None], lesson.questions)[:, 0]
            yield rule, count, {"task_loss": loss.to(answers.device)}
