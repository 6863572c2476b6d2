"""From a table of objects to first-round tasks, for all questions or those that need a person."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from daer_core.data.frames import concat_nonempty, is_in
from daer_core.formats import answers
from daer_core.params import PlanParams
from daer_core.planning.audit import select_audited
from daer_core.planning.plan import ACCEPT, DEFERRED, REQUERY, count_reviews
from daer_core.requery import matching
from daer_core.requery.assessment import assess_unasked
from daer_core.requery.estimates import MODEL
from daer_core.requery.ingestion import find_new_questions, normalize_question_ids
from daer_core.requery.log import EXPERT_ROUND, AnswerLog, conform_table
from daer_core.requery.matching import ImageIndex
from daer_core.requery.outputs import extract_identifiers, render_task_files
from daer_core.requery.planner import ESCALATIONS, TASKS, PlanningContext, choose_stem
from daer_core.requery.state import compute_next_tries, compute_state
from daer_core.seeds.space import SeedSpace


@dataclass(frozen=True)
class FirstRound:
    """What `daer ask` does with one table.

    Attributes:
        additions: The rows to append to the log.
        files: The task files, by their path in the task's reports.
        earlier_count: The questions that were asked or answered before.
        left_out: Those that the budget leaves to the model, with `score` and `decision`.
    """

    additions: AnswerLog
    files: dict[str, str]
    earlier_count: int
    left_out: pd.DataFrame


def ask_first_round(
    file: Path,
    seed_space: SeedSpace,
    index: ImageIndex,
    log: AnswerLog,
    now: str,
    params: PlanParams,
    budget: tuple[str, PlanningContext] | None = None,
) -> FirstRound:
    """Issue tasks for the questions in `file` that have neither an answer nor an open task.

    Args:
        file: A table of objects.
        seed_space: The task's.
        index: Finds the table's photos.
        log: The task's log so far.
        now: The time, in ISO format.
        params: The `id_columns` to keep, and the share of the model's seeds to `audit`.
        budget: How many of the table's questions to ask in all, as a count or a share, and the
            models that say where an answer is worth most.
    """
    given = seed_space.read_answers(file, seed_space.question_columns)
    given, logged = seed_space.expand_questions(given), log.get_questions()
    ids = normalize_question_ids(given.rows["question"])
    given = replace(given, rows=given.rows.assign(question=ids, state=answers.EMPTY))
    given = matching.fill_from_question_ids(given, seed_space, index, logged)
    marks, _ = matching.assign_questions(
        matching.attach_photos(given, seed_space, index), seed_space, index
    )
    questions = conform_table("questions", marks.drop_duplicates("question"), "file", "digest")

    state = compute_state(log).reindex(questions["question"]).set_axis(questions.index)
    # A withdrawn batch leaves its open tasks in the log, but not in the state.
    is_awaited = is_in(questions["question"], log.get_open_tasks()["question"])
    is_open = (
        state["status"].isna() | (state["status"] == DEFERRED) | (state["seed_source"] == MODEL)
    )
    new = questions[is_open & state["batch"].isna() & ~is_awaited]
    earlier_count = len(questions) - len(new)

    additions, decisions = AnswerLog(), conform_table("decisions")
    asked = new
    if budget and len(new):
        amount, context = budget
        additions = assess_unasked(new, context.assess)
        ranked = additions.estimates.sort_values(["value", "question"], ascending=[False, True])
        left_out = ranked[max(0, count_reviews(amount, len(questions)) - earlier_count) :]
        asked = new[~is_in(new["question"], left_out["question"])]
        threshold = context.policy.compute_unasked_threshold(left_out["score"], len(questions))
        is_accepted = left_out["score"] <= threshold
        decisions = left_out[["question", "score"]].assign(
            decision=np.where(is_accepted, ACCEPT, DEFERRED),
            threshold=np.where(is_accepted, threshold, np.nan),
        )
    # Without a threshold, the model's seed is not accepted while a person is being asked.
    reopened = asked[["question"]][state["last_decision"][asked.index].notna()]

    next_tries = compute_next_tries(log, pd.Index(asked["question"])).to_numpy()
    stem = choose_stem(file.stem, log.tasks["task"].unique().tolist())
    asked = asked.assign(task=f"{TASKS}/{stem}", issued_at=now, **{"try": next_tries})
    accepted = new[is_in(new["question"], decisions["question"][decisions["decision"] == ACCEPT])]
    audited = accepted[select_audited(accepted["question"], params.audit)]
    audited = audited.assign(task=f"{ESCALATIONS}/{stem}", issued_at=now, **{"try": EXPERT_ROUND})
    identifiers = extract_identifiers(given, marks, params.id_columns)
    additions = additions.append(
        AnswerLog(
            find_new_questions(new, logged),
            decisions=conform_table(
                "decisions", concat_nonempty(decisions, reopened.assign(decision=REQUERY))
            ),
            tasks=conform_table("tasks", concat_nonempty(asked, audited)),
            identifiers=identifiers,
        )
    )
    files = render_task_files(f"{TASKS}/{stem}", asked, seed_space)
    files |= render_task_files(f"{ESCALATIONS}/{stem}", audited, seed_space)
    return FirstRound(additions, files, earlier_count, decisions)
