"""Each question's state, as a function of the answers received and the tasks issued."""

import numpy as np
import pandas as pd

from daer_core.data.frames import is_in
from daer_core.formats import answers
from daer_core.planning.plan import ACCEPT, DEFERRED, ESCALATE, REQUERY
from daer_core.requery.estimates import ANSWER, MODEL, select_current_estimates
from daer_core.requery.log import EXPERT_ROUND, OMITTED, PHOTO_REPLACED, SCHEMAS, AnswerLog

ACCEPTED, FINAL, NOT_VISIBLE = "accepted", "final", answers.NOT_VISIBLE
PENDING, ESCALATED = "pending", "escalated"
# How a plan states each status.
DECISIONS = {
    **dict.fromkeys((ACCEPTED, FINAL, NOT_VISIBLE), ACCEPT),
    PENDING: REQUERY,
    ESCALATED: ESCALATE,
    DEFERRED: DEFERRED,
}
# The columns of an answer that a question's row keeps, beside the task's own.
_KEPT_COLUMNS = {"question", "version", "content", "by_model", "seed", "score", "additional_error"}


def compute_state(log: AnswerLog) -> pd.DataFrame:
    """Return a row for each question, indexed by its id.

    Beside the question's columns and those of its best answer, a row has:

    - the columns of its estimate, of which `score` and `predicted_*` replace the answer's;
    - `best_score`, the lowest score of one of its answers alone;
    - `status`, and `tries`, the rounds in which the crowd answered it;
    - `seed_votes` and `not_visible_votes`, and `expert_state` if an expert answered;
    - `deciding_score`, the score that must be within the threshold for acceptance;
    - the last plan's `threshold`, `last_decision`, `last_score` and `plan_file_id`;
    - the unanswered `task` and its `try`, or `retry_at` if an export omitted that task;
    - `next_try`, `review_count`, `was_escalated` and `is_answered`.
    """
    deliveries, questions = log.get_deliveries(), log.get_questions()
    is_listed = is_in(questions.index, deliveries["question"])
    is_first_round = ~log.tasks["is_review"] & (log.tasks["try"] != EXPERT_ROUND)
    is_listed |= is_in(questions.index, log.tasks["question"][is_first_round])
    is_listed |= is_in(questions.index, log.estimates["question"][log.estimates["basis"] == ""])
    state = questions[is_listed & ~questions["is_replaced"]]
    current = log.get_current_answers()
    estimates = select_current_estimates(log.estimates, current)
    state = _apply_estimates(state.join(_summarize_answers(current, estimates)), estimates)
    state = state.join(_summarize_rounds(log, deliveries, state.index))

    decisions = log.decisions.drop_duplicates("question", keep="last").set_index("question")
    names = {"decision": "last_decision", "score": "last_score", "file_id": "plan_file_id"}
    state = state.join(decisions.rename(columns=names))
    return state.assign(status=compute_status(state))


def compute_status(state: pd.DataFrame) -> "pd.Series[str]":
    """Apply the rules of docs/requery.md. The first condition that holds decides."""
    has_credible_seed = state["best_score"] <= state["threshold"]
    is_outvoted = state["not_visible_votes"] >= state["seed_votes"].clip(lower=1)
    conditions = [
        (state["expert_state"] == answers.SEED, FINAL),
        (state["expert_state"] == answers.NOT_VISIBLE, NOT_VISIBLE),
        (state["deciding_score"] <= state["threshold"], ACCEPTED),
        (is_outvoted & ~has_credible_seed, NOT_VISIBLE),
        (state["try"] == EXPERT_ROUND, ESCALATED),
        (state["try"].notna(), PENDING),
    ]
    masks, statuses = zip(*conditions, strict=True)
    return pd.Series(np.select(masks, statuses, DEFERRED), state.index, "str")


def compute_next_tries(log: AnswerLog, questions: "pd.Index[str]") -> "pd.Series[int]":
    """Return for each question a `try` that no task or answer has had, withdrawn ones included."""
    rounds = pd.concat(
        [log.deliveries.set_index("question")["round"], log.tasks.set_index("question")["try"]]
    )
    last_rounds = rounds.groupby("question").max().reindex(questions, fill_value=0)
    return pd.Series(last_rounds.clip(lower=0) + 1)


def _summarize_answers(current: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
    """The best answer (the latest expert's, the estimate's, or the best-scored), and the votes."""
    is_final = current["is_expert"] & (current["state"] != answers.EMPTY)
    sequence = pd.factorize(current["version"])[0]
    chosen = current[["question"]].join(estimates[["version", "content"]], on="question")
    ranked = current.assign(
        expert_state=current["state"].where(is_final),
        expert_rank=np.where(is_final, -1 - sequence, 0),
        is_other=(chosen != current[chosen.columns]).any(axis=1),
        is_empty=current["state"] == answers.EMPTY,
    ).sort_values(["score", "is_empty"], kind="stable")
    best = ranked.sort_values(["expert_rank", "is_other"], kind="stable").drop_duplicates(
        "question"
    )
    hidden = [*SCHEMAS["answers"].keys() - _KEPT_COLUMNS, "expert_rank", "is_other", "is_empty"]
    best = best.drop(columns=hidden).set_index("question")

    # An answer with several marks is one vote, at its best score.
    votes = ranked[~ranked["is_expert"]].drop_duplicates(["question", "answer"])
    for name, state in (("seed_votes", answers.SEED), ("not_visible_votes", answers.NOT_VISIBLE)):
        counts = votes["question"][votes["state"] == state].value_counts()
        best[name] = counts.reindex(best.index, fill_value=0)
    # To win against n votes for "not visible", the n best seeds must each be credible alone.
    seeds = votes[votes["state"] == answers.SEED].set_index("question")
    ranks = seeds.groupby("question").cumcount().to_numpy() + 1
    required = best["not_visible_votes"].reindex(seeds.index).to_numpy()
    contested = seeds["score"][ranks == required].reindex(best.index)
    return best.assign(
        best_score=seeds["score"][ranks == 1].reindex(best.index),
        deciding_score=contested.where(best["not_visible_votes"] > 0, 0),
    )


def _apply_estimates(state: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
    """An expert's seed is used as it is, and so is the best answer where there is no estimate."""
    sources = pd.Series(np.where(state["by_model"].eq(True), MODEL, ANSWER), state.index, "str")
    state = state.assign(
        seed_source=sources.where(state["score"].notna()),
        used_seed=state["seed"],
        value=state["score"],
    )
    estimates = estimates.drop(columns=["basis", "version", "content", "expert_distance"])
    is_estimated = is_in(state.index, estimates.index) & state["expert_state"].isna()
    for name, values in estimates.reindex(state.index).items():
        is_replacing = name in state and not is_estimated.all()
        state[name] = values.where(is_estimated, state[name] if is_replacing else None)
    contested = state["deciding_score"].where(state["batch"].notna(), 0)
    return state.assign(deciding_score=np.maximum(contested, state["score"]))


def _summarize_rounds(
    log: AnswerLog, deliveries: pd.DataFrame, questions: "pd.Index[str]"
) -> pd.DataFrame:
    answered = deliveries[(deliveries["round"] >= 0) & (deliveries["cause"] != OMITTED)]
    rounds = answered[["question", "round"]].drop_duplicates()
    counts = {
        "tries": rounds["question"][rounds["round"] != EXPERT_ROUND].value_counts(),
        "review_count": log.tasks["question"][log.tasks["is_review"]].value_counts(),
    }
    summary = pd.DataFrame({name: n.reindex(questions, fill_value=0) for name, n in counts.items()})
    summary["next_try"] = compute_next_tries(log, questions)
    reopened = deliveries["question"][deliveries["cause"] == PHOTO_REPLACED]
    summary["is_answered"] = is_in(questions, rounds["question"]) | is_in(questions, reopened)
    escalated = log.tasks["question"][log.tasks["try"] == EXPERT_ROUND]
    summary["was_escalated"] = is_in(questions, escalated)

    # Only the last task counts: one that a later task replaced is no longer awaited.
    last_tasks = log.tasks.drop_duplicates("question", keep="last").index
    tasks = log.get_open_tasks().loc[lambda rows: rows.index.isin(last_tasks)].set_index("question")
    awaited = tasks[tasks["retry_at"] == ""][["task", "try"]].astype({"try": float})
    return summary.join(awaited).assign(retry_at=tasks["retry_at"].reindex(questions).fillna(""))
