"""Which seeds to ask for again: the one planner behind the command, the pipeline and Python."""

import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike, NDArray

from daer_core.errors import DaerError, format_truncated_list
from daer_core.evaluation.metrics import Floats, validate_arrays
from daer_core.formats.score_tables import ERROR, SCORE, list_methods, normalize_method_name
from daer_core.params import BUDGET, PLANNING_METHOD
from daer_core.planning.promise import Promise

ACCEPT, REQUERY, ESCALATE, DEFERRED = "accept", "requery", "escalate", "deferred"
NO_SEED = np.inf


@dataclass(frozen=True)
class Plan:
    """Errors are means over seeds, or None where nothing says what a score means."""

    decisions: NDArray[np.str_]
    # The highest score that is accepted.
    threshold: float | None
    expected_without: float | None
    expected_with: float | None

    @property
    def review_count(self) -> int:
        return int(np.isin(self.decisions, [REQUERY, ESCALATE]).sum())


def plan(
    scores: ArrayLike,
    *,
    budget: int | str | None = None,
    promise: Promise | None = None,
    calibration: pd.DataFrame | None = None,
    method: str = PLANNING_METHOD,
    out_of_tries: ArrayLike = False,
) -> Plan:
    """Decide on a score for each question, by a budget or by a promise and a calibration table.

    Args:
        scores: One for each question; the highest is rejected first, and equal scores in the
            order given. A question with no seed has the score `numpy.inf`.
        budget: The reviews to spend, as a count or a share such as "10%".
        promise: The MAE that accepted seeds must meet, in place of a budget.
        calibration: A row for each question of a study, with `additional_error`,
            `score_<method>`, and optionally `photo` and `fold`. A promise needs it. With the
            columns `question` and `round`, it has a row for each round of asking again, and
            the promise holds after each round for all that was accepted so far.
        method: The method that gave `scores`.
        out_of_tries: For each question, whether a rejection escalates it to an expert.

    Raises:
        DaerError: If `calibration` cannot support `promise`.

    >>> result = plan([0.1, 9.0, 0.5, 2.0], budget="25%")
    >>> result.decisions.tolist(), result.expected_without, round(result.expected_with, 2)
    (['accept', 'requery', 'accept', 'accept'], 2.9, 0.87)
    """
    values = np.asarray(scores, np.float64)
    if np.isnan(values).any():
        raise DaerError("a score is not a number")
    has_seed = values != NO_SEED
    study = None if calibration is None else _read_calibration(calibration, method)

    if budget is not None and promise is None:
        is_rejected = _select_highest(values, count_reviews(budget, len(values)))
        threshold = (
            float(values[has_seed & ~is_rejected].max())
            if (has_seed & ~is_rejected).any()
            else None
        )
    elif promise is not None and budget is None:
        if study is None:
            raise DaerError("a target MAE needs a calibration table")
        threshold = _find_threshold(study, values[has_seed], promise) if has_seed.any() else None
        is_rejected = ~has_seed if threshold is None else values > threshold
    else:
        raise DaerError("give either a budget or a target MAE")

    outcomes = [is_rejected & np.asarray(out_of_tries), is_rejected, has_seed]
    decisions = np.select(outcomes, [ESCALATE, REQUERY, ACCEPT], DEFERRED)
    expected = values if method == PLANNING_METHOD else _predict_errors(values, study)
    expected_without, expected_with = (
        None if expected is None or not is_included.any() else float(expected[is_included].mean())
        for is_included in (has_seed, has_seed & ~is_rejected)
    )
    return Plan(decisions, threshold, expected_without, expected_with)


def select_method(table: pd.DataFrame, requested_name: str | None) -> str:
    """Return `requested_name`, else the only method of `table`, else the counterfactual one."""
    methods = list_methods(table)
    method = methods[0] if len(methods) == 1 else PLANNING_METHOD
    method = normalize_method_name(requested_name).removeprefix(SCORE) if requested_name else method
    if method not in methods:
        raise DaerError(f"there is no column {SCORE}{method}; the methods are {', '.join(methods)}")
    return method


def _select_highest(scores: Floats, count: int) -> NDArray[np.bool_]:
    if not count:
        return np.zeros(len(scores), bool)
    cutoff = np.partition(scores, -count)[-count]
    is_selected: NDArray[np.bool_] = scores > cutoff
    is_selected[np.flatnonzero(scores == cutoff)[: count - is_selected.sum()]] = True
    return is_selected


def _read_calibration(calibration: pd.DataFrame, method: str) -> pd.DataFrame:
    for name in (ERROR, SCORE + method):
        if name not in calibration:
            raise DaerError(f"the calibration table has no column {name}")
    if "question" in calibration:
        is_repeat = calibration.filter(["question", "round"]).duplicated()
        repeated = calibration["question"][is_repeat].unique().tolist()
        if repeated:
            raise DaerError(
                f"the calibration table repeats the question {format_truncated_list(repeated, 3)}, "
                "which would count as new evidence; use calibration.parquet, not scores.parquet"
            )
    errors, scores = validate_arrays(calibration[ERROR], calibration[SCORE + method])
    photos = pd.factorize(calibration["photo"])[0] if "photo" in calibration else range(len(errors))
    scorers = next(
        (calibration[name].to_numpy() for name in ("fold", "run") if name in calibration), 0
    )
    study = pd.DataFrame({"score": scores, "error": errors, "photo": photos, "scorer": scorers})
    if not {"question", "round"} <= set(calibration):
        return study.assign(round=1, until=np.inf)
    # A round is reached only at thresholds below the scores of all earlier ones.
    rounds = calibration["round"].rank(method="dense").to_numpy(int)
    study = study.assign(round=rounds, question=calibration["question"].to_numpy())
    study = study.sort_values("round", kind="stable")
    lowest = study.groupby("question")["score"].cummin()
    study["until"] = lowest.groupby(study["question"]).shift(fill_value=np.inf)
    return study[study["score"] < study["until"]]


def _find_threshold(study: pd.DataFrame, batch_scores: Floats, promise: Promise) -> float:
    # SciPy takes a while to import, and a plan by budget does without it.
    from daer_core.planning import certified, gamma_bound

    if promise.certified:
        return certified.find_threshold(
            study, certified.list_candidate_thresholds(batch_scores), promise
        )
    return gamma_bound.find_threshold(study, promise)


def _predict_errors(scores: Floats, study: pd.DataFrame | None) -> Floats | None:
    """For a score that is no expected error, the study's mean error at that score."""
    if study is None:
        return None
    by_score = study[study["round"] == 1].groupby("score")["error"].agg(["mean", "size"])
    isotonic_fit = scipy.optimize.isotonic_regression(by_score["mean"], weights=by_score["size"]).x
    return np.asarray(np.interp(scores, by_score.index, isotonic_fit))


def parse_budget(budget: int | str) -> int | Fraction:
    """Parse `budget`: a count as an integer, and a percentage as a fraction of 1.

    >>> parse_budget("200"), parse_budget("12,5 %")
    (200, Fraction(1, 8))
    """
    match = re.fullmatch(BUDGET, str(budget).strip())
    if not match:
        raise DaerError(
            f"the budget {budget!r} is not a count such as 200, nor a share such as 10%"
        )
    count, percent = match.groups()
    return int(count) if count else Fraction(percent.replace(",", ".")) / 100


def count_reviews(budget: int | str, question_count: int) -> int:
    """Return the reviews that `budget` allows for `question_count`. A share is rounded down.

    >>> count_reviews("10%", 25), count_reviews(40, 25), count_reviews("29 %", 100)
    (2, 25, 29)
    """
    parsed = parse_budget(budget)
    return min(parsed, question_count) if isinstance(parsed, int) else int(parsed * question_count)
