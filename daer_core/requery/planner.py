"""One turn of the loop: new files to plans, or a table of objects to first-round tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from daer_core.data.frames import concat_nonempty, is_in
from daer_core.data.hashing import compute_content_id
from daer_core.formats.answers import Answers
from daer_core.formats.writers import format_csv
from daer_core.planning.plan import ACCEPT
from daer_core.requery import matching
from daer_core.requery.annotators import compute_pseudonym
from daer_core.requery.assessment import assess_questions
from daer_core.requery.estimates import Assessor
from daer_core.requery.ingestion import (
    Batch,
    Ingestion,
    ingest_batch,
)
from daer_core.requery.log import EXPERT_ROUND, NO_ROUND, PHOTO_REPLACED, AnswerLog, conform_table
from daer_core.requery.matching import ImageIndex
from daer_core.requery.outputs import extract_identifiers, render_task_files, select_public_columns
from daer_core.requery.policy import ReviewPolicy, decide
from daer_core.requery.state import compute_state
from daer_core.requery.summary import PlanSummary, Provenance, summarize_plan
from daer_core.seeds.panel import Case, Line, PanelJson, try_open_photo
from daer_core.seeds.space import SeedSpace

TASKS, ESCALATIONS = "tasks", "escalations"
# The report shows this many of a plan's worst seeds.
_PANEL_COUNT = 6


@dataclass(frozen=True)
class PlanningContext:
    """The trained models and the policy, ready to plan."""

    space: SeedSpace
    index: ImageIndex
    assess: Assessor
    policy: ReviewPolicy
    provenance: Provenance

    def draw_worst_seeds(self, decided: pd.DataFrame) -> list[PanelJson]:
        """Return a panel as JSON for each of the first seeds of a plan's rows, `decided`."""
        panels = []
        directories = self.index.directories
        for seed in decided.dropna(subset="score").head(_PANEL_COUNT).to_dict("records"):
            photo = directories.find_by_path(seed["location"]) if directories else None
            case = Case(try_open_photo(photo.file) if photo else None, seed, [seed])
            line = Line(seed["decision"], f"score {seed['score']:.2f}")
            panels.append(self.space.draw_case(case).add_lines(line).to_json())
        return panels


@dataclass(frozen=True)
class BatchPlan:
    batch: Batch
    summary: PlanSummary
    # The files for the user, by their path in the task's reports.
    files: dict[str, str]
    # The plan's rows of `decide`, worst first.
    decided: pd.DataFrame
    has_updates: bool


@dataclass
class _Received:
    batch: Batch
    updated_questions: "pd.Series[str]"
    skipped: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["row", "reason"]))
    row_count: int = 0
    unit: str = "row"


class Planner:
    """Receives all new files first and then decides once, so that their split does not count.

    `additions` holds the rows to append to the stored log. A call that raises adds nothing.
    Who answered is logged only with an `annotator_key`, as a pseudonym under it.
    """

    def __init__(
        self,
        seed_space: SeedSpace,
        index: ImageIndex,
        assess: Assessor,
        log: AnswerLog,
        now: str,
        id_columns: Sequence[str] = (),
        annotator_key: bytes | None = None,
    ) -> None:
        self._id_columns, self._annotator_key = id_columns, annotator_key
        self._seed_space, self._index, self._assess, self._now = seed_space, index, assess, now
        self.log, self.additions = log, AnswerLog()
        self._received: list[_Received] = []
        self._replanned: list[str] = []

    def receive_batch(self, batch: Batch, given: Answers | None, index: ImageIndex) -> None:
        """Log and score the rows `given` by a file whose photos `index` resolves.

        Without `given`, the batch is a copy or a replan of answers that the log has already.
        """
        additions, received = AnswerLog(), _Received(batch, pd.Series(dtype="str"))
        if given is not None:
            read = ingest_batch(batch, given, self._seed_space, index, self.log, self._now)
            received = _Received(
                batch, read.updated_questions, read.skipped, read.row_count, read.unit
            )
            identifiers = extract_identifiers(given, read.deliveries, self._id_columns)
            additions = replace(self._assess_ingestion(batch, read), identifiers=identifiers)
        if batch.is_replanned:
            log = self.log.append(additions)
            file_ids = [*batch.previous_file_ids, batch.file_id]
            state = compute_state(log)
            questions = log.deliveries["question"][log.deliveries["file_id"].isin(file_ids)]
            replanned = state.index[is_in(state.index, questions)]
            replanned = replanned.union(state.index[state["plan_file_id"].isin(file_ids)])
            additions = additions.append(self._reassess_questions(log, replanned))
            received.updated_questions = pd.concat(
                [received.updated_questions, pd.Series(replanned)]
            )
            self._replanned += replanned.tolist()
        self._append_to_log(additions)
        self._received.append(received)

    def reopen_questions(self, batch: Batch, digests: Mapping[str, str]) -> None:
        """Retract the answers on replaced photos, and open their questions on the new ones.

        Args:
            batch: The name and id under which this is recorded.
            digests: The SHA-256 that each replaced photo has now, by its `location`.
        """
        old = self.log.get_questions().reset_index()
        old = old[old["location"].isin(digests) & ~old["is_replaced"]]
        content_ids = old["location"].map(digests).map(compute_content_id)
        new = old.assign(photo_id=content_ids, content_id=content_ids)
        # A photo that cannot be read keeps the old one's size; its task will show that.
        photos, _ = matching.find_photos(
            old["location"].drop_duplicates(), self._seed_space, self._index
        )
        new.update(old[["location"]].join(photos.drop(columns="location"), on="location"))
        new["question"] = matching.identify_questions(new)

        # Where two photos swapped names, their questions and answers only move.
        moved = new["question"][new["question"] != old["question"]]
        closed = old[~is_in(old["question"], moved)]
        current = self.log.get_current_answers()
        retracted = current[is_in(current["question"], closed["question"])][["answer", "question"]]
        reopened = new[["question"]].assign(answer=new["question"])
        deliveries = concat_nonempty(retracted, reopened).assign(
            file_id=batch.file_id, batch=batch.name, cause=PHOTO_REPLACED, round=NO_ROUND
        )
        self._append_to_log(
            AnswerLog(
                questions=conform_table(
                    "questions", concat_nonempty(closed.assign(is_replaced=True), new)
                ),
                deliveries=conform_table("deliveries", deliveries),
            )
        )
        self._received.append(_Received(batch, new["question"]))

    def decide_questions(
        self, policy: ReviewPolicy, state: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Return the rows of `decide` for all that was received. `state` is the log's."""
        state = compute_state(self.log) if state is None else state
        reviews = self.log.tasks[self.log.tasks["is_review"]]
        is_open = reviews.index.isin(self.log.get_open_tasks().index)
        owners = [pd.Series(dtype="str")]
        for received in (other for other in self._received if len(other.updated_questions)):
            batch = received.batch
            # A batch's plan keeps the rows of its earlier versions.
            earlier = state.index[state["plan_file_id"].isin(batch.previous_file_ids)]
            owners.insert(0, pd.Series(batch.file_id, earlier, "str"))
            owners.append(pd.Series(batch.file_id, pd.Index(received.updated_questions), "str"))
            if batch.is_replanned:
                is_own = is_open & reviews["file_id"].isin(batch.previous_file_ids)
                reviews["file_id"] = reviews["file_id"].mask(is_own, batch.file_id)
        file_ids = pd.concat(owners).loc[lambda ids: ~ids.index.duplicated(keep="last")]
        spent = reviews["file_id"].value_counts()
        return decide(state, file_ids, self._replanned, spent, policy, self._now)

    def make_plans(self, policy: ReviewPolicy, provenance: Provenance) -> list[BatchPlan]:
        """Decide on all that was received, and return a plan for each batch."""
        state = compute_state(self.log)
        decided = self.decide_questions(policy, state)
        decided["issued_at"], used_stems = self._now, self.log.tasks["task"].unique().tolist()
        directories = np.where(decided["try"] == EXPERT_ROUND, ESCALATIONS, TASKS)
        stems = {}
        for received in self._received:
            stem = stems[received.batch.file_id] = choose_stem(received.batch.name, used_stems)
            used_stems.append(f"{TASKS}/{stem}")
        paths = decided["file_id"].map(stems).astype("str").radd(np.char.add(directories, "/"))
        decided["task"] = decided["task"].astype("str").mask(decided["is_due"], paths)
        due = decided[decided["is_due"]].reset_index()
        self._append_to_log(
            AnswerLog(
                decisions=conform_table("decisions", decided.reset_index()),
                tasks=conform_table("tasks", due.assign(is_review=~due["is_audit"])),
            )
        )
        total_budget = policy.compute_total_budget(int(state["is_answered"].sum()))
        return [
            self._describe_plan(received, decided, policy, provenance, total_budget)
            for received in self._received
        ]

    def _describe_plan(
        self,
        received: _Received,
        decided: pd.DataFrame,
        policy: ReviewPolicy,
        provenance: Provenance,
        total_budget: int | None,
    ) -> BatchPlan:
        name, decided = received.batch.name, decided[decided["file_id"] == received.batch.file_id]
        files: dict[str, str] = {}
        for stem, questions in decided[decided["is_due"]].reset_index().groupby("task"):
            files |= render_task_files(str(stem), questions, self._seed_space)
        summary = replace(
            summarize_plan(
                name, decided, received.row_count, received.skipped, policy, provenance, self._now
            ),
            task_files=[path for path in files if path.endswith(".json")] or list(files),
            total_spent=int(self.log.tasks["is_review"].sum()),
            total_budget=total_budget,
        )
        shown = decided.assign(task=decided["task"].where(decided["decision"] != ACCEPT))
        table = select_public_columns(shown, self._seed_space, "decision", "tries", "batch", "task")
        files |= {
            f"plans/{name}.csv": format_csv(table),
            f"summaries/{name}.md": summary.format_markdown(),
            f"skipped/{name}.csv": format_csv(
                received.skipped.rename(columns={"row": received.unit})
            ),
        }
        return BatchPlan(
            received.batch, summary, files, decided, len(received.updated_questions) > 0
        )

    def _append_to_log(self, additions: AnswerLog) -> None:
        self.log, self.additions = self.log.append(additions), self.additions.append(additions)

    def _assess_ingestion(self, batch: Batch, read: Ingestion) -> AnswerLog:
        # A copy delivers nothing of its own, or it would outlive its original's withdrawal.
        if batch.is_reread and read.updated_questions.empty:
            return AnswerLog(questions=read.questions)
        columns = read.new_marks.columns.intersection(list(self._seed_space.seed_columns))
        marks = conform_table("answers", read.new_marks, *columns)
        if key := self._annotator_key:
            pseudonyms = [compute_pseudonym(name, key) for name in read.new_marks["worker_id"]]
            marks["annotator"] = pd.Series(pseudonyms, dtype="str")
        log = self.log.append(AnswerLog(read.questions, marks, read.deliveries))
        questions = pd.Index(pd.concat([read.updated_questions, marks["question"]]))
        assessed = assess_questions(
            log, questions, self._seed_space, self._index, self._assess, read.new_marks
        )
        # The log keeps the order of the file, and the last row of a mark holds.
        keys = ["version", "content"]
        rows = concat_nonempty(marks, assessed.answers).drop_duplicates(keys, keep="last")
        return replace(
            assessed,
            questions=read.questions,
            answers=marks[keys].merge(rows)[rows.columns],
            deliveries=read.deliveries,
        )

    def _reassess_questions(self, log: AnswerLog, questions: "pd.Index[str]") -> AnswerLog:
        space, index = self._seed_space, self._index
        return assess_questions(log, questions, space, index, self._assess, is_replanned=True)


def choose_stem(name: str, used_paths: list[str]) -> str:
    """Return `name`, numbered if a task file has it: its tasks may be with a crowd already.

    >>> choose_stem("week", ["tasks/Week", "escalations/week~2"])
    'week~3'
    """
    used = {path.partition("/")[2].casefold() for path in used_paths}
    stems = (name if number == 1 else f"{name}~{number}" for number in range(1, len(used) + 2))
    return next(stem for stem in stems if stem.casefold() not in used)
