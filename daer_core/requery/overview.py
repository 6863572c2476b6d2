"""What a task has cost and bought so far, where its harm comes from, and what audits show.

All of it follows from the log's current answers, so a replan or a withdrawal leaves it right.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from daer_core.data.frames import is_in
from daer_core.data.photos import BOX_COLUMNS
from daer_core.formats import answers
from daer_core.params import PlanParams
from daer_core.planning.audit import AuditResult, compute_distance_limit, evaluate_audit
from daer_core.requery.annotators import estimate_outlier_rates
from daer_core.requery.estimates import select_current_estimates, select_fused_marks
from daer_core.requery.log import EXPERT_ROUND, AnswerLog
from daer_core.requery.policy import ReviewPolicy
from daer_core.requery.state import FINAL, NOT_VISIBLE, PENDING
from daer_core.seeds.space import SeedSpace
from daer_core.task.info import TaskInfo

# The sentences name this many of the most harmful subjects and annotators.
_NAMED_COUNT = 3
_DATE_LENGTH = len("2026-01-31")


@dataclass(frozen=True)
class Overview:
    """`totals` has numbers by description, and `tables` the CSV files by name."""

    totals: dict[str, float]
    sentences: list[str]
    tables: dict[str, pd.DataFrame]
    audit: AuditResult | None


def build_overview(
    log: AnswerLog,
    state: pd.DataFrame,
    record_times: Mapping[str, str],
    space: SeedSpace,
    info: TaskInfo,
    params: PlanParams,
    load_policy: Callable[[], ReviewPolicy | None],
) -> Overview:
    """Summarize `log`, whose `state` is from `compute_state`.

    Args:
        log: A task's log.
        state: Its questions.
        record_times: The ISO time of each record, by the name that starts its file ids.
        space: The task's seed space.
        info: The task's.
        params: Its prices, target and whether annotators are tracked.
        load_policy: Gives the policy with its study, or None if that is stale. Only an audit
            of a target calls it.
    """
    current = log.get_current_answers()
    file_ids = log.get_deliveries().drop_duplicates("version").set_index("version")["file_id"]
    records = current["version"].map(file_ids).astype("str").str.replace("/.*", "", regex=True)
    # A migrated record's files have no record of their own.
    times = records.map(record_times).fillna(min(record_times.values(), default=""))
    current["date"] = times.astype("str").str[:_DATE_LENGTH]

    errors = _compare_errors(state, current)
    timeline = _build_timeline(current, log.tasks, errors, params)
    harm = _tabulate_harm(errors, space)
    totals = {
        "answers bought": timeline["answers"].sum() + timeline["expert_answers"].sum(),
        "tasks open": ((state["status"] == PENDING) | (state["try"] == EXPERT_ROUND)).sum(),
        "expected error": errors["error"].mean(),
        "expected error removed": (errors["error_as_given"] - errors["error"]).mean(),
        "cost": timeline["cost"].sum() if "cost" in timeline else None,
    }
    numbers = {name: float(value) for name, value in totals.items() if pd.notna(value)}
    sentences = _describe_totals(numbers, timeline, harm, info.loss_unit) if len(state) else []
    tables = {"timeline.csv": timeline, "harm.csv": harm}
    if params.track_annotators:
        table = tables["annotators.csv"] = _tabulate_annotators(current)
        worst = table[::-1].head(_NAMED_COUNT)[["annotator", "outlier_rate"]].to_numpy()
        names = ", ".join(f"{annotator} ({rate:.0%})" for annotator, rate in worst)
        sentences += [f"The annotators with the most outliers: {names}."] * bool(names)
    if audit := _evaluate_audits(log, state, current, info, params, load_policy):
        sentences.append(audit.format_sentence(info.loss_unit))
    return Overview(numbers, sentences, tables, audit)


def _compare_errors(state: pd.DataFrame, current: pd.DataFrame) -> pd.DataFrame:
    """Each question's expected `error` now, and with its first answer as given."""
    seeds = current[(current["state"] == answers.SEED) & ~current["is_expert"]]
    is_first = seeds["version"] == seeds.groupby("question")["version"].transform("first")
    first = seeds[is_first].sort_values("score").drop_duplicates("question").set_index("question")
    rows = state[state["score"].notna() & (state["status"] != NOT_VISIBLE)]
    errors = rows["score"].mask(rows["status"] == FINAL, 0)
    as_given = first["score"].reindex(rows.index).fillna(errors)
    return rows.assign(
        error=errors, error_as_given=as_given, date=first["date"].reindex(rows.index)
    )


def _build_timeline(
    current: pd.DataFrame, tasks: pd.DataFrame, errors: pd.DataFrame, params: PlanParams
) -> pd.DataFrame:
    paid = current[~current["by_model"]].drop_duplicates("answer")
    counts = {
        "answers": paid["date"][~paid["is_expert"]].value_counts(),
        "expert_answers": paid["date"][paid["is_expert"]].value_counts(),
        "tasks_issued": tasks["issued_at"].str[:_DATE_LENGTH].value_counts(),
        "new_questions": errors["date"].value_counts(),
    }
    table = pd.DataFrame(counts).fillna(0).astype(int).sort_index().rename_axis("date")
    table = table.join(errors.groupby("date")[["error_as_given", "error"]].mean().round(6))
    if (cost := params.compute_cost(table["answers"], table["expert_answers"])) is not None:
        table["cost"] = cost.round(6)
    return table.reset_index()


def _tabulate_harm(errors: pd.DataFrame, space: SeedSpace) -> pd.DataFrame:
    """By what was asked for; or by the answer, where every question asks the same."""
    subjects = space.describe_questions(errors).drop(
        columns=[*BOX_COLUMNS, "instance"], errors="ignore"
    )
    if subjects.columns.empty:
        subjects = errors.filter(space.seed_columns).select_dtypes(exclude="number")
    if subjects.columns.empty:
        subjects = subjects.assign(subject="all")
    groups = subjects.join(errors[["error_as_given", "error"]]).groupby(
        list(subjects), dropna=False
    )
    table = groups.mean().assign(questions=groups.size())
    table["share"] = groups["error_as_given"].sum() / errors["error_as_given"].sum()
    return table.sort_values("share", ascending=False, kind="stable").round(6).reset_index()


def _tabulate_annotators(current: pd.DataFrame) -> pd.DataFrame:
    """The most reliable comes first."""
    seeds = select_fused_marks(current).sort_values("score")
    groups = seeds.drop_duplicates(["version", "question"]).groupby("annotator")["score"]
    table = (
        estimate_outlier_rates(seeds)[0].rename("outlier_rate").rename_axis("annotator").to_frame()
    )
    table = table.assign(answers=groups.size(), error_as_given=groups.mean())
    return table.sort_values("outlier_rate", kind="stable").round(6).reset_index()


def _evaluate_audits(
    log: AnswerLog,
    state: pd.DataFrame,
    current: pd.DataFrame,
    info: TaskInfo,
    params: PlanParams,
    load_policy: Callable[[], ReviewPolicy | None],
) -> AuditResult | None:
    """Escalations are chosen for being hard, so only audits count."""
    tasks = log.tasks[(log.tasks["try"] == EXPERT_ROUND) & ~log.tasks["is_review"]]
    rows = state[is_in(state.index, tasks["question"]) & (state["status"] == FINAL)]
    distances = select_current_estimates(log.estimates, current)["expert_distance"]
    rows = rows.assign(distance=distances.reindex(rows.index)).dropna(subset="distance")
    if rows.empty:
        return None
    limit = None
    if params.target_mae is not None and (policy := load_policy()):
        study = policy.first_round[policy.study_scores <= rows["threshold"].max()]
        limit = compute_distance_limit(study, params.target_mae)
    values = rows["distance"].to_numpy(), rows["photo_id"].to_numpy()
    return evaluate_audit(*values, info.max_loss, params.confidence, limit)


def _describe_totals(
    totals: Mapping[str, float], timeline: pd.DataFrame, harm: pd.DataFrame, unit: str
) -> list[str]:
    cost = f", at a cost of {totals['cost']:,.2f}" if "cost" in totals else ""
    lines = [
        f"{totals['answers bought']:,.0f} answers bought, {timeline['expert_answers'].sum():,} of "
        f"them from experts{cost}. {totals['tasks open']:,.0f} tasks are open."
    ]
    if "expected error" in totals:
        error, removed = totals["expected error"], totals["expected error removed"]
        lines.append(
            f"Expected MAE in {unit}: {error:.3g} now; {error + removed:.3g} with each question's "
            "first answer as given."
        )
    if len(harm) > 1:
        subjects = (
            harm.iloc[:, : list(harm).index("error_as_given")].astype("str").fillna("no answer")
        )
        names = (
            f"{' '.join(subject).replace('_', ' ')} ({share:.0%})"
            for subject, share in zip(
                subjects.to_numpy()[:_NAMED_COUNT], harm["share"], strict=False
            )
        )
        lines.append(f"The most harm comes from: {', '.join(names)}.")
    return lines
