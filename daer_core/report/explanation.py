"""One photo's questions as panels: their seeds, those seeds' scores, and the error map."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daer_core.data.dataset import JsonObject
from daer_core.data.frames import concat_nonempty, is_in
from daer_core.data.photos import BOX_COLUMNS
from daer_core.evidence import Evidence
from daer_core.formats.score_tables import ERROR, SCORE
from daer_core.params import PLANNING_METHOD
from daer_core.requery.estimates import ANSWER, FUSED, MODEL, PREDICTED, USED
from daer_core.requery.log import AnswerLog
from daer_core.requery.scoring import ErrorMap
from daer_core.requery.state import NOT_VISIBLE, compute_state
from daer_core.seeds.markers import SeedRole
from daer_core.seeds.panel import Case, Line, Panel, try_open_photo
from daer_core.seeds.space import SeedSpace
from daer_core.task.base import Task

# These keep a figure legible: twelve rows of panels, and the text under each.
MAX_QUESTION_COUNT, _MAX_SEED_COUNT = 48, 8
_QUESTION_COLUMNS = ["question", *BOX_COLUMNS, "kind", "object", "instance", "fold"]


def collect_photo_seeds(
    photo: Mapping[Any, Any],
    dataset_questions: pd.DataFrame,
    study: pd.DataFrame,
    log: AnswerLog,
    space: SeedSpace,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a photo's questions and their scored seeds, each with its `role`.

    Args:
        photo: A row of `find_photos`.
        dataset_questions: The data set's questions.
        study: The study's seeds, with their scores.
        log: The batches' questions and answers.
        space: The task's seed space.
    """
    photo_id, logged = photo["photo_id"], log.get_questions().reset_index()
    logged = logged[logged["photo_id"] == photo_id][_QUESTION_COLUMNS]
    questions = concat_nonempty(dataset_questions[dataset_questions["photo"] == photo_id], logged)
    questions = questions.drop_duplicates("question")

    study = study[study["photo"] == photo_id].drop_duplicates(["question", "seed"])
    study = study.assign(score=study[SCORE + PLANNING_METHOD], batch="study", role=SeedRole.UNUSED)
    answers = log.get_current_answers().merge(logged).dropna(subset="score")
    seeds = concat_nonempty(_assign_roles(answers, log, space), study)
    seeds = seeds[is_in(seeds["question"], questions["question"])]
    photo_columns = {name: photo[name] for name in ("photo", "photo_id", "file", "digest")}
    return questions.assign(**photo_columns), seeds.astype({"seed": int})


def describe_study_seeds(task: Task[Any], study: Evidence, seeds: pd.DataFrame) -> pd.DataFrame:
    """Add `predicted_*` to `seeds` of the `study`, as a batch's seeds have it."""
    if seeds.empty:
        return seeds
    predictions = study.gather_response("prediction", seeds)
    described = task.describe_predictions(predictions, study.metadata)
    return seeds.join(described.set_axis(seeds.index).add_prefix(PREDICTED))


def draw_questions(
    seed_space: SeedSpace,
    questions: pd.DataFrame,
    seeds: pd.DataFrame,
    compute_map: Callable[[pd.DataFrame], ErrorMap] | None,
    dataset_metadata: JsonObject,
    unit: str,
) -> list[Panel]:
    """Return a panel for each of the first `MAX_QUESTION_COUNT` questions.

    Args:
        seed_space: The task's.
        questions: From `collect_photo_seeds`.
        seeds: From `collect_photo_seeds`.
        compute_map: `TrainedTask.compute_error_map`, or None if the seeds cannot be enumerated.
        dataset_metadata: The data set's, such as its class names.
        unit: That of the task's loss.
    """
    panels, ranked = [], seeds.assign(is_unused=seeds["role"] == SeedRole.UNUSED)
    ranked = ranked.sort_values(["is_unused", "score"])
    for index in range(min(len(questions), MAX_QUESTION_COUNT)):
        row = questions.iloc[[index]]
        question = {k: v for k, v in row.to_dict("records")[0].items() if np.ndim(v) or pd.notna(v)}
        own = ranked[ranked["question"] == question["question"]]
        records = own.head(_MAX_SEED_COUNT).to_dict("records")
        case = Case(try_open_photo(Path(question["file"])), question, records, dataset_metadata)
        if compute_map:
            prediction, values, has_gold = compute_map(row)
            case = replace(
                case,
                prediction=prediction,
                values=values,
                max_value=values.max(),
                value_label=f"{'' if has_gold else 'expected '}additional error, {unit}",
                is_estimate=True,
            )
        lines = [_describe_seed(seed, seed_space) for seed in records]
        panels.append(seed_space.draw_case(case).add_lines(*lines))
    return panels


def _assign_roles(answers: pd.DataFrame, log: AnswerLog, space: SeedSpace) -> pd.DataFrame:
    """Return `answers` with their `role`, after a row for each seed in use that nobody gave."""
    state = compute_state(log)
    state = state[state["expert_state"].isna() & (state["status"] != NOT_VISIBLE)]
    is_given = state["seed_source"].isin([ANSWER, FUSED]) | (
        (state["seed_source"] == MODEL) & (state["used_seed"] == state["seed"])
    )
    is_used = is_in(
        answers["version"] + answers["content"], (state["version"] + state["content"])[is_given]
    )
    roles = pd.Series(SeedRole.UNUSED, answers.index, "str").mask(is_used, SeedRole.USED)
    answers = answers.assign(role=roles.mask(answers["is_expert"], SeedRole.EXPERT))

    others = state[~is_given & state["score"].notna()].reset_index()
    names = {USED + name: name for name in ("seed", *space.seed_columns)} | {"seed_source": "batch"}
    predicted = [name for name in others.columns if name.startswith(PREDICTED)]
    others = others.filter(["question", "score", ERROR, *predicted, *names]).rename(columns=names)
    return concat_nonempty(others.assign(role=SeedRole.USED), answers)


def _describe_seed(seed: Mapping[Any, Any], seed_space: SeedSpace) -> Line:
    values = [seed.get(name) for name in seed_space.seed_columns]
    texts = [str(round(value, 2) if isinstance(value, float) else value) for value in values]
    error = "" if pd.isna(seed.get(ERROR)) else f", adds {seed[ERROR]:.1f}"
    return Line(
        f"{seed['batch']} ({seed['role']}), {', '.join(texts)}", f"score {seed['score']:.2f}{error}"
    )
