"""Error against paid answers for each policy, from a replay of the study.

A replay has a row for each `question`, `rule` and `answer_count`: the `additional_error` and
`task_loss` of what the rule uses after that many answers, and its `score` and `value` where the
rule has them; for audits, daer's rules may add the `distance` to the prediction under gold.
The question's first `real_count` answers are real, and the others simulated.
A policy is a rule with an order in which to buy further answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from daer_core.evaluation.bootstrap import Integers, Resamples, compute_interval
from daer_core.evaluation.metrics import Floats
from daer_core.formats.score_tables import ERROR

MAX_ANSWER_COUNT = 3
# The rules that every task has. Any other is one of the task's own for k answers.
LATEST, BEST_SCORED, FUSED, REPAIRED = "latest", "best_scored", "fused", "repaired"
ONE_ANSWER, DAER, DAER_SELECTIVE = "one_answer", "daer", "daer_selective"
# Answers per question, finest where the curves are steep.
_BUDGETS = [step / 20 for step in range(31)] + [1.75, 2, 2.5, 3]


@dataclass(frozen=True)
class Policy:
    """Each question gets `min_count` answers. The highest `priority` gets the next one."""

    label: str
    rule: str
    priority: str
    min_count: int = 1
    max_count: int = MAX_ANSWER_COUNT


POLICIES = {
    ONE_ANSWER: Policy("One answer, as given", LATEST, "random", max_count=1),
    "random_requery": Policy("Random re-query", LATEST, "random", max_count=2),
    "paper_daer": Policy("The paper's DAER, with replacement", LATEST, "score", max_count=2),
    BEST_SCORED: Policy("Keep the best-scored answer", BEST_SCORED, "score"),
    "daer_without_repair": Policy("daer, without repair", FUSED, "value"),
    DAER: Policy("daer", REPAIRED, "value"),
    DAER_SELECTIVE: Policy("daer, choosing what to ask", REPAIRED, "value", min_count=0),
}


class PolicyPoint(TypedDict):
    """A row of policies.csv. `simulated_share` is of the answers bought."""

    policy: str
    answers_per_question: float
    additional_error: float
    task_loss: float
    additional_error_low: float | None
    additional_error_high: float | None
    task_loss_low: float | None
    task_loss_high: float | None
    simulated_share: float


class Match(TypedDict):
    """The fewest answers per question at which a policy's error is at most the rival's."""

    answers_per_question: float | None
    interval: list[float] | None


class PolicyResults(TypedDict):
    """`rival` is the k-answer rule with the least error at the most answers, if there is one."""

    labels: dict[str, str]
    points: list[PolicyPoint]
    rival: PolicyPoint | None
    matches: dict[str, Match]


def allocate_answers(priorities: Floats, min_count: int, total: int) -> Integers:
    """Return each question's answers when `total` are bought, always at the highest priority.

    Args:
        priorities: That of one more answer after 0, 1, ... answers, or NaN if there is none.
        min_count: The answers that each question gets first.
        total: The answers to buy, if that many exist.

    >>> allocate_answers(np.array([[5.0, 1, 9], [3, 4, np.nan]]), 0, 3).tolist()
    [1, 2]
    """
    # An answer is reached only after those before it, so a later priority never brings it forward.
    reachable = np.minimum.accumulate(priorities[:, min_count:], axis=1).T.ravel()
    count = min(total - min_count * len(priorities), np.count_nonzero(~np.isnan(reachable)))
    bought = np.argsort(-reachable, kind="stable")[:count] % len(priorities)
    return min_count + np.bincount(bought, minlength=len(priorities))


def compare_policies(replay: pd.DataFrame) -> PolicyResults:
    """Return each policy's curve on `replay`, and where daer's match the best k-answer rule."""
    questions = replay.drop_duplicates("question").set_index("question")
    resamples, real_counts = Resamples.from_photos(questions["photo"]), questions["real_count"]
    rules = [r for r in replay["rule"].unique() if r not in (LATEST, BEST_SCORED, FUSED, REPAIRED)]
    points: list[PolicyPoint] = []
    draws = []
    for name, counts, errors, losses in _run_policies(replay, questions.index, rules):
        draws.append(resamples.compute_mean(errors))
        error_low, error_high = compute_interval(draws[-1]) or (None, None)
        loss_low, loss_high = compute_interval(resamples.compute_mean(losses)) or (None, None)
        simulated_count = (counts - real_counts).clip(lower=0).sum()
        points.append(
            {
                "policy": name,
                "answers_per_question": round(float(counts.mean()), 3),
                "additional_error": float(errors.mean()),
                "task_loss": float(losses.mean()),
                "additional_error_low": error_low,
                "additional_error_high": error_high,
                "task_loss_low": loss_low,
                "task_loss_high": loss_high,
                "simulated_share": float(simulated_count / max(1, counts.sum())),
            }
        )

    labels = {name: policy.label for name, policy in POLICIES.items()}
    labels |= {rule: f"{rule.replace('_', ' ').capitalize()} of k answers" for rule in rules}
    table = pd.DataFrame(points)
    rivals = table[table["policy"].isin(rules) & (table["answers_per_question"] > 1)]
    if rivals.empty:
        return {"labels": labels, "points": points, "rival": None, "matches": {}}
    rival = rivals.sort_values(["answers_per_question", ERROR], ascending=[False, True]).index[0]
    errors = np.column_stack([table[ERROR], np.array(draws)])
    matches = {
        name: _find_match(table["answers_per_question"][rows], errors[rows] <= errors[rival])
        for name in (DAER, DAER_SELECTIVE)
        if (rows := table["policy"] == name).any()
    }
    return {"labels": labels, "points": points, "rival": points[rival], "matches": matches}


def _run_policies(
    replay: pd.DataFrame, questions: "pd.Index[str]", rules: list[str]
) -> Iterator[tuple[str, Integers, Floats, Floats]]:
    """Yield a policy's name and each question's answer count, error and loss, at each budget."""
    by_rule = dict(iter(replay.groupby("rule")))

    def pivot_column(rule: str, name: str) -> Floats:
        table = by_rule[rule].pivot(index="question", columns="answer_count", values=name)
        return table.reindex(index=questions, columns=range(MAX_ANSWER_COUNT + 1)).to_numpy(float)

    available = (~np.isnan(pivot_column(LATEST, ERROR))).sum(axis=1)
    random_order = np.random.default_rng(0).random((len(questions), 1))
    allocations = {
        rule: [available.clip(max=k + 1) for k in range(MAX_ANSWER_COUNT)] for rule in rules
    }
    for name, policy in POLICIES.items():
        is_random = policy.priority == "random"
        priorities = random_order if is_random else pivot_column(policy.rule, policy.priority)
        is_open = np.arange(MAX_ANSWER_COUNT + 1) < available.clip(max=policy.max_count)[:, None]
        allocations[name] = [
            allocate_answers(np.where(is_open, priorities, np.nan), policy.min_count, total)
            for budget in _BUDGETS
            if policy.min_count <= budget <= policy.max_count
            for total in [int(budget * len(questions) + 1e-6)]
        ]

    rows = np.arange(len(questions))
    for name in [*POLICIES, *rules]:
        rule = POLICIES[name].rule if name in POLICIES else name
        errors, losses = pivot_column(rule, ERROR), pivot_column(rule, "task_loss")
        for counts in {counts.sum(): counts for counts in allocations[name]}.values():
            yield name, counts, errors[rows, counts], losses[rows, counts]


def _find_match(budgets: "pd.Series[float]", is_matched: Floats) -> Match:
    """`is_matched` has a row for each budget; a column for the study, then one for each draw."""
    fewest = np.where(is_matched.any(axis=0), budgets.to_numpy()[is_matched.argmax(axis=0)], np.inf)
    low, high = np.quantile(fewest[1:], [0.025, 0.975], method="inverted_cdf")
    return {
        "answers_per_question": float(fewest[0]) if np.isfinite(fewest[0]) else None,
        "interval": [float(low), float(high)] if np.isfinite(high) else None,
    }
