"""From a file of answers to rows of the log. Every row is used, or skipped with a reason."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from daer_core.data.frames import concat_nonempty, is_in
from daer_core.data.hashing import hash_id, hash_ids
from daer_core.data.photos import BOX_COLUMNS
from daer_core.formats import answers
from daer_core.formats.answers import Answers
from daer_core.formats.tables import normalize_names
from daer_core.formats.urls import extract_path
from daer_core.requery import matching
from daer_core.requery.log import (
    CORRECTED,
    EXPERT_ROUND,
    NO_ROUND,
    OMITTED,
    PHOTO_REPLACED,
    REJECTED,
    UNREADABLE,
    AnswerLog,
    conform_table,
    join_round_keys,
)
from daer_core.requery.matching import ImageIndex
from daer_core.seeds.space import SeedSpace

# An export may omit a task because it was skipped, or because nobody has reached it yet. Asking
# again at once would pay twice for the second kind.
OMITTED_TASK_TIMEOUT = timedelta(days=7)
_QUESTION_ID = r"q[0-9a-f]{16}"
# Two annotations with one tool id are distinct if they differ in one of these.
_ID_SCOPES = ["subject", "project", "created_at", "try"]
_FOR_REPLACED_PHOTO = "answers a photo that has been replaced"


@dataclass(frozen=True)
class Batch:
    """One version of a file of answers."""

    name: str
    file_id: str
    # None if the batch is replanned from the log alone.
    file: Path | None
    is_expert: bool = False
    # The batch's earlier versions that are not withdrawn, oldest first.
    previous_file_ids: tuple[str, ...] = ()
    # Whether the same bytes were read before, so that nothing in them is an edit.
    is_reread: bool = False
    is_replanned: bool = False


@dataclass(frozen=True)
class Ingestion:
    """What a file adds to the log, before its new marks are scored."""

    # The marks that are not current in the log yet, with their photos' columns.
    new_marks: pd.DataFrame
    questions: pd.DataFrame
    deliveries: pd.DataFrame
    updated_questions: "pd.Series[str]"
    # The `row` and `reason` of each row that was not used as given.
    skipped: pd.DataFrame
    row_count: int
    # What the file's rows are called: "row" or "task".
    unit: str


def ingest_batch(
    batch: Batch, given: Answers, seed_space: SeedSpace, index: ImageIndex, log: AnswerLog, now: str
) -> Ingestion:
    """Compare the rows in `given` with `log`, at the ISO time `now`."""
    history = log.get_deliveries()
    latest = history.drop_duplicates("answer", keep="last").set_index("answer")
    logged = log.get_questions()
    rows = _identify_annotations(given.rows, batch.is_expert, log)
    rows["reason"] = rows["reason"].mask(rows["state"] == answers.PENDING, "not answered yet")
    is_rejected = rows["state"] == answers.REJECTED
    rows["reason"] = rows["reason"].mask(is_rejected, "rejected by a reviewer")
    outdated_reasons = _explain_outdated(rows, latest, batch)
    is_outdated = outdated_reasons != ""
    rows["reason"] = rows["reason"].mask(is_outdated, outdated_reasons)

    is_answer = rows["state"].isin([answers.SEED, answers.EMPTY, answers.NOT_VISIBLE])
    usable = replace(given, rows=rows[is_answer & ~is_outdated])
    usable = matching.fill_from_question_ids(usable, seed_space, index, logged)
    usable = matching.attach_photos(usable, seed_space, index)
    issued_for = logged[logged["is_replaced"]]["photo_id"].reindex(usable.rows["question"])
    is_late = issued_for.notna().to_numpy() & (issued_for.to_numpy() != usable.rows["photo_id"])
    marks, strays = matching.assign_questions(usable.select_rows(~is_late), seed_space, index)
    skipped = [part[["row", "reason"]] for part in (rows, marks, strays)]

    def skip_rows(
        part: pd.DataFrame, is_skipped: ArrayLike, reasons: "str | pd.Series[str]"
    ) -> None:
        if np.any(is_skipped):
            skipped.append(part[["row"]].assign(reason=reasons)[np.asarray(is_skipped)])

    skip_rows(usable.rows, is_late, _FOR_REPLACED_PHOTO)

    marks = _identify_marks(marks, seed_space, batch.is_expert)
    is_duplicate = marks.duplicated(["answer", "content"])
    skip_rows(marks, is_duplicate, "repeats an earlier row")
    marks = marks[~is_duplicate]
    marks["version"] = compute_versions(marks)
    corrections = _find_corrections(marks, seed_space, batch, log)
    reasons = _explain_superseded(marks, corrections, seed_space, batch, log, latest)
    skip_rows(marks, reasons != "", reasons)
    marks = marks[reasons == ""]
    is_current = is_in(marks["version"], latest["version"])
    skip_rows(marks, is_current, "repeats an earlier batch")

    voided = concat_nonempty(rows[~is_answer & ~is_outdated], strays)
    voided = voided[
        (voided["state"] != answers.PENDING) & ~is_in(voided["answer"], marks["answer"])
    ]
    delivered = concat_nonempty(
        _expand_voided(voided, history, logged), marks.drop_duplicates(["answer", "question"])
    )
    delivered["round"] = _assign_rounds(delivered, corrections, batch, log)
    deliveries = concat_nonempty(
        conform_table("deliveries", corrections.assign(version="", cause=CORRECTED, row=-1)),
        conform_table("deliveries", delivered),
    )
    if given.omits_skipped and not batch.is_reread:
        deliveries = concat_nonempty(_find_omitted_tasks(rows, batch, log, now), deliveries)
    deliveries = deliveries.assign(file_id=batch.file_id, batch=batch.name)

    skipped_rows = pd.concat(skipped).drop_duplicates()
    return Ingestion(
        marks[~is_current],
        find_new_questions(marks, logged),
        deliveries,
        _find_updated_questions(deliveries, history, latest),
        skipped_rows[skipped_rows["reason"] != ""].sort_values("row", kind="stable"),
        rows["row"].nunique(),
        given.unit,
    )


def compute_versions(marks: pd.DataFrame) -> "pd.Series[str]":
    """Return, for each mark, a hash of its answer's id and of all that answer's marks."""
    contents: dict[str, list[str]] = {}
    for answer, content in zip(marks["answer"].tolist(), marks["content"].tolist(), strict=True):
        contents.setdefault(answer, []).append(content)
    versions = {answer: hash_id("v", answer, *sorted(ids)) for answer, ids in contents.items()}
    return marks["answer"].map(versions).astype("str")


def find_new_questions(rows: pd.DataFrame, logged: pd.DataFrame) -> pd.DataFrame:
    """Return the questions of `rows` that the log lacks, or has with their photo elsewhere."""
    questions = conform_table("questions", rows.drop_duplicates("question"))
    if logged.empty:
        return questions
    keys = ["question", "location", "content_id", "url", "is_replaced"]
    merged = questions[keys].merge(logged.reset_index()[keys], how="left", indicator=True)
    return questions[merged["_merge"] == "left_only"]


def normalize_question_ids(ids: "pd.Series[str]") -> "pd.Series[str]":
    """Return daer's ids in lower case, and "" for other text in a `question` column."""
    return ids.str.lower().where(ids.str.lower().str.fullmatch(_QUESTION_ID), "")


def _identify_annotations(rows: pd.DataFrame, is_expert: bool, log: AnswerLog) -> pd.DataFrame:
    """Give each row with a tool's id its `answer`, which is the log's if that has the same one."""
    rows = rows.assign(question=normalize_question_ids(rows["question"]))
    rows["try"] = rows["try"].str.extract(r"^([0-9]{1,9})(?:[.,]0*)?$")[0].fillna("")
    rows["has_tool_id"] = rows["answer"] != ""
    if not rows["has_tool_id"].any():
        return rows.assign(key=rows["answer"], subject=rows["answer"])
    named = rows[rows["has_tool_id"]]
    paths = named["photo"].map({name: extract_path(name) for name in named["photo"].unique()})
    scope = named["question"].mask(named["question"] == "", paths.astype("str"))
    named["key"] = _hash_keys(is_expert, scope, named["answer"])
    subject = [normalize_names(named["object"]), normalize_names(named["keypoint"])]
    subjects = hash_ids("s", *subject, *(named[side] for side in BOX_COLUMNS))
    named["subject"] = pd.Series(subjects, named.index, "str").where(named["question"] == "", "")
    new_ids = hash_ids("a", *(named[name] for name in ("key", *_ID_SCOPES)))

    known = log.answers[is_in(log.answers["key"], named["key"])].drop_duplicates("answer")
    pairs = named[["key", *_ID_SCOPES]].reset_index(names="mark")
    pairs = pairs.merge(known[["key", "answer", *_ID_SCOPES]], on="key", suffixes=("", "_known"))
    pairs["agreement"] = 0
    for name in _ID_SCOPES:
        # JSON-MIN has no project, and must still match the same annotation in a full export.
        is_equal = pairs[name] == pairs[f"{name}_known"]
        pairs["agreement"] += is_equal
        pairs = pairs[is_equal | (pairs[name] == "") | (pairs[f"{name}_known"] == "")]
    known_ids = pairs.sort_values("agreement", kind="stable").groupby("mark")["answer"].last()
    named["answer"] = known_ids.reindex(named.index).fillna(pd.Series(new_ids, named.index, "str"))
    for name in ("answer", "key", "subject"):
        rows[name] = named[name].astype("str").reindex(rows.index, fill_value="")
    return rows


def _hash_keys(is_expert: bool, *columns: "pd.Series[str]") -> "pd.Series[str]":
    # An expert who repeats the crowd's answer has still answered.
    prefix = "expert a" if is_expert else "a"
    return pd.Series(hash_ids(prefix, *columns), columns[0].index, "str")


def _identify_marks(marks: pd.DataFrame, seed_space: SeedSpace, is_expert: bool) -> pd.DataFrame:
    """Hash each mark's `content`, which with its `try` identifies an answer that has no id."""
    marks = marks.assign(is_expert=is_expert)
    if is_expert:
        marks["state"] = marks["state"].mask(marks["by_model"], answers.EMPTY)
        marks["by_model"] = False
    columns = (marks[name] for name in ("question", "state", "by_model", *seed_space.seed_columns))
    marks["content"] = pd.Series(hash_ids("c", *columns), marks.index, "str")
    keys = _hash_keys(is_expert, marks["content"], marks["try"])
    for name in ("answer", "key"):
        marks[name] = marks[name].where(marks["has_tool_id"], keys)
    return marks


def _explain_outdated(rows: pd.DataFrame, latest: pd.DataFrame, batch: Batch) -> "pd.Series[str]":
    """Why a row with a tool's id must not replace what the log has of that annotation, or ""."""
    known = latest.reindex(rows["answer"]).set_axis(rows.index)
    is_dated = (rows["updated_at"] != "") & (known["updated_at"].fillna("") != "")
    is_newer = is_dated & (rows["updated_at"] > known["updated_at"])
    # Not every export says that an annotation was rejected, so silence lifts no rejection.
    is_lifted = is_newer | (known["file_id"].isin(batch.previous_file_ids) & (not batch.is_reread))
    conditions = [
        (is_dated & (rows["updated_at"] < known["updated_at"]), "a later edit replaces it"),
        ((known["cause"] == PHOTO_REPLACED) & ~is_newer, _FOR_REPLACED_PHOTO),
        ((known["cause"] == REJECTED) & ~is_lifted, "rejected by a reviewer"),
    ]
    masks, reasons = zip(*conditions, strict=True)
    return pd.Series(np.select(masks, reasons, ""), rows.index, "str")


def _get_last_version(batch: Batch, log: AnswerLog) -> list[str]:
    """The id of the batch's last file that delivered anything, in a list of at most one."""
    file_ids = log.deliveries["file_id"]
    return file_ids[file_ids.isin(batch.previous_file_ids)].tail(1).tolist()


def _find_corrections(
    marks: pd.DataFrame, seed_space: SeedSpace, batch: Batch, log: AnswerLog
) -> pd.DataFrame:
    """Deliveries of answers without ids that this file drops, each for its `correction`.

    A row that is dropped with nothing in its place stays in the log.
    """
    history = log.get_deliveries().loc[lambda rows: rows["version"] != ""]
    if history.empty or batch.is_reread:
        return history[:0].assign(correction="")
    marks = marks[~marks["has_tool_id"]]
    revised = _get_last_version(batch, log)
    seeds = marks[list(seed_space.seed_columns)]
    # A file that repeats most of another's coordinates revises it, whatever its name. Classes
    # repeat between workers by chance, so they prove nothing.
    if seeds.select_dtypes(float).shape == seeds.shape:
        distinct = marks["answer"][~seeds.duplicated()]
        shares = pd.Series(is_in(history["answer"], distinct), history["file_id"])
        shares = shares.groupby("file_id").mean()
        revised += shares.index[shares > 0.5].tolist()
    earlier = history[history["file_id"].isin(revised)]
    is_repeated = is_in(earlier["answer"], marks["answer"])
    dropped = earlier[~is_repeated].drop_duplicates("answer", keep="last")
    added = marks[~is_in(marks["answer"], earlier["answer"])]
    if dropped.empty or added.empty:
        return dropped[:0].assign(correction="")

    current = log.get_current_answers().loc[lambda rows: ~rows["has_tool_id"]]
    dropped = dropped.merge(current[["answer", "try", "is_expert"]])
    dropped = dropped.join(log.get_questions()[["photo_id", "kind"]], on="question")
    keys = ["photo_id", "kind", "try", "is_expert"]
    added = added[[*keys, "question", "row", "answer"]].rename(columns={"answer": "correction"})
    pairs = dropped.merge(added, on=keys, suffixes=("", "_new"))
    # In a revised file, a row that keeps its number may also have moved to another box.
    pairs["is_same_row"] = (pairs["row"] == pairs["row_new"]) & bool(is_repeated.any())
    pairs = pairs[pairs["is_same_row"] | (pairs["question"] == pairs["question_new"])]
    pairs = pairs.sort_values("is_same_row", ascending=False, kind="stable")
    paired: dict[str, str] = {}
    used: set[str] = set()
    for answer, correction, is_same_row in pairs[
        ["answer", "correction", "is_same_row"]
    ].to_numpy():
        if answer not in paired and (is_same_row or correction not in used):
            paired[answer] = correction
            used.add(correction)
    corrected = dropped.assign(correction=dropped["answer"].map(paired).astype("str"))
    # A file with no row left of its last version may as well hold the next round's answers.
    corrected["round"] = corrected["round"] if is_repeated.any() else NO_ROUND
    return corrected.dropna(subset="correction")


def _explain_superseded(
    marks: pd.DataFrame,
    corrections: pd.DataFrame,
    seed_space: SeedSpace,
    batch: Batch,
    log: AnswerLog,
    latest: pd.DataFrame,
) -> "pd.Series[str]":
    """Why a mark that the log had once must not count again, or ""."""
    known = latest.reindex(marks["answer"]).set_axis(marks.index)
    is_restored = is_in(marks["answer"], corrections["correction"].astype("str"))
    was_delivered = is_in(marks["version"], log.get_deliveries()["version"])
    is_edited = batch.is_reread & was_delivered & (marks["version"] != known["version"])

    # A cumulative table still has its rows for the old photo, under the same name.
    replaced = latest.index[latest["cause"] == PHOTO_REPLACED]
    own = log.deliveries["answer"][log.deliveries["file_id"].isin(batch.previous_file_ids)]
    old = log.answers[is_in(log.answers["answer"], replaced) & is_in(log.answers["answer"], own)]
    is_for_old_photo = np.zeros(len(marks), bool)
    if len(old := old[~old["by_model"]]):
        columns = ["photo", "kind", *BOX_COLUMNS, "try", "state", *seed_space.seed_columns]
        old = old.join(log.get_questions(), on="question").reindex(columns=columns)
        old_ids, new_ids = (hash_ids("", *(t[name] for name in columns)) for t in (old, marks))
        is_for_old_photo = np.isin(new_ids, old_ids) & ~marks["has_tool_id"]
    conditions = [
        (is_for_old_photo, _FOR_REPLACED_PHOTO),
        ((known["cause"] == CORRECTED) & ~is_restored, "a later row corrects it"),
        (is_edited & (known["cause"] != PHOTO_REPLACED), "a later edit replaces it"),
    ]
    masks, reasons = zip(*conditions, strict=True)
    return pd.Series(np.select(masks, reasons, ""), marks.index, "str")


def _expand_voided(
    voided: pd.DataFrame, history: pd.DataFrame, logged: pd.DataFrame
) -> pd.DataFrame:
    """Rejected and unreadable rows retract their earlier version, and use up their task."""
    if voided.empty:
        return voided
    voided = voided.assign(
        version="", cause=np.where(voided["state"] == answers.REJECTED, REJECTED, UNREADABLE)
    )
    served = history[is_in(history["answer"], voided["answer"])][["answer", "question"]]
    retractions = voided.drop(columns="question").merge(served.drop_duplicates())
    closing = voided[is_in(voided["question"], logged.index)]
    by_row = _hash_keys(False, closing["question"], closing["try"])
    closing["answer"] = closing["answer"].mask(closing["answer"] == "", by_row)
    return concat_nonempty(retractions, closing).drop_duplicates(["answer", "question"])


def _assign_rounds(
    delivered: pd.DataFrame, corrections: pd.DataFrame, batch: Batch, log: AnswerLog
) -> "pd.Series[int]":
    """The round that each delivery answers: its `try`, or else what the log implies."""
    if batch.is_expert:
        return pd.Series(EXPERT_ROUND, delivered.index)
    history = log.deliveries[is_in(log.deliveries["question"], delivered["question"])]
    history = history[(history["round"] >= 0) & (history["cause"] != OMITTED)]

    def look_up_round(earlier: pd.DataFrame, *keys: str) -> "pd.Series[float]":
        if earlier.empty:
            return pd.Series(np.nan, delivered.index)
        rounds = earlier.drop_duplicates(list(keys), keep="last")[[*keys, "round"]]
        merged = delivered[list(keys)].merge(rounds, how="left")
        return merged["round"].astype(float).set_axis(delivered.index)

    corrected = corrections[corrections["round"] >= 0].assign(answer=corrections["correction"])
    crowd_tasks = log.tasks[log.tasks["try"] != EXPERT_ROUND].rename(columns={"try": "round"})
    candidates = [
        pd.to_numeric(delivered["try"], errors="coerce"),
        look_up_round(history, "answer", "question"),
        look_up_round(corrected.dropna(subset="file_id").astype({"answer": "str"}), "answer"),
        # A second worker on the same task of the tool is no new round, however late.
        look_up_round(history[history["task_id"] != ""], "task_id", "question"),
        look_up_round(crowd_tasks, "question"),
    ]
    if _answers_open_tasks(delivered, batch, log):
        del candidates[1]
    return pd.concat(candidates, axis=1).bfill(axis=1).iloc[:, 0].fillna(1).astype("int64")


def _answers_open_tasks(delivered: pd.DataFrame, batch: Batch, log: AnswerLog) -> bool:
    """Whether a table without ids holds a new round, so that a repeated value answers its task.

    It does if all of its questions await an answer, and it extends or revises no earlier file.
    """
    if batch.is_reread or delivered["has_tool_id"].any():
        return False
    if not is_in(delivered["question"], log.get_open_tasks()["question"]).all():
        return False
    history = log.deliveries
    is_repeated = pd.Series(is_in(history["answer"], delivered["answer"]), history["file_id"])
    is_revision = is_repeated[is_repeated.index.isin(_get_last_version(batch, log))].any()
    return not (is_revision or is_repeated.groupby("file_id").all().any())


def _find_omitted_tasks(rows: pd.DataFrame, batch: Batch, log: AnswerLog, now: str) -> pd.DataFrame:
    """Deliveries for the open tasks that an export without skipped tasks should have had."""
    tasks = log.tasks[(log.tasks["try"] == EXPERT_ROUND) == batch.is_expert]
    listed = tasks[is_in(join_round_keys(tasks, "try"), join_round_keys(rows, "try"))]
    open_tasks = log.get_open_tasks()
    omitted = open_tasks[open_tasks.index.isin(tasks.index.difference(listed.index))]
    is_in_listed_file = omitted["task"].isin(listed["task"])
    # A whole task file may have been skipped, which shows only once a later one is exported.
    omitted = omitted[is_in_listed_file | (omitted.index < listed.index.max())]
    # An export that lists unanswered tasks omits only skipped ones.
    lists_unanswered = bool((rows["state"] == answers.PENDING).any())
    omitted["is_skipped"] = is_in_listed_file[omitted.index] & lists_unanswered
    # The timeout restarts only while the crowd is still working through that task file.
    is_progressing = omitted["task"].isin(listed["task"][listed.index.isin(open_tasks.index)])
    omitted = omitted[(omitted["retry_at"] == "") | omitted["is_skipped"] | is_progressing]
    omitted, is_skipped = omitted.drop(columns="is_skipped"), omitted["is_skipped"]
    retry_at = (datetime.fromisoformat(now) + OMITTED_TASK_TIMEOUT).isoformat()
    omitted = omitted.assign(
        answer=_hash_keys(batch.is_expert, omitted["question"], omitted["try"].astype("str")),
        round=omitted["try"],
        cause=np.where(is_skipped, UNREADABLE, OMITTED),
        retry_at=np.where(is_skipped, "", retry_at),
    )
    return conform_table("deliveries", omitted)


def _find_updated_questions(
    deliveries: pd.DataFrame, history: pd.DataFrame, latest: pd.DataFrame
) -> "pd.Series[str]":
    """The questions that gain, lose or change an answer, or whose task is answered or omitted."""
    known = latest[["version", "cause"]].reindex(deliveries["answer"]).set_axis(deliveries.index)
    is_changed = (deliveries[["version", "cause"]] != known).any(axis=1)
    history = history[is_in(history["answer"], deliveries["answer"])]
    is_changed |= ~is_in(join_round_keys(deliveries, "round"), join_round_keys(history, "round"))
    changed = deliveries[is_changed]
    # An edited click may have left one box for another.
    left = history["question"][is_in(history["answer"], changed["answer"])]
    return pd.Series(pd.concat([changed["question"], left]).unique(), dtype="str")
