"""A plan for a file of scores, as `daer plan` makes it."""

from pathlib import Path

import numpy as np
import pandas as pd

from daer_core.errors import DaerError
from daer_core.formats.score_tables import ERROR, SCORE, read_scores
from daer_core.formats.tables import normalize_name
from daer_core.planning.plan import NO_SEED, plan, select_method
from daer_core.planning.promise import Promise

# The largest errors of the paper's tasks: a misclassification in percent, and an angle in degrees.
_MAX_CLASSIFICATION_ERROR, _MAX_ANGLE_ERROR = 100, 180


def plan_table(
    path: Path,
    budget: str | None,
    target_mae: float | None,
    calibration: Path | None,
    method: str | None,
    confidence: float,
    certified: bool,
    max_error: float | None,
) -> tuple[pd.DataFrame, list[str]]:
    """Return the table at `path` with a `decision` column, and lines that summarize the plan.

    Args:
        path: A table of scores.
        budget: The reviews to spend, as a count or a share.
        target_mae: The MAE to promise, in place of a budget.
        calibration: A study's table of scores and errors.
        method: The method to plan by, where the table has several.
        confidence: As in `Promise`.
        certified: As in `Promise`.
        max_error: As in `Promise`. If None, it is inferred from the study where possible.
    """
    if (budget is None) == (target_mae is None):
        raise DaerError("give either --budget or --target-mae")
    if target_mae is not None and calibration is None:
        raise DaerError(
            "--target-mae needs --calibration, such as reports/<task>/calibration.parquet"
        )
    if certified and target_mae is None:
        raise DaerError("--certified needs --target-mae")
    table = read_scores(path, with_errors=False, accept_plan=True)
    study = read_scores(calibration).values if calibration else None
    method = select_method(table.values, method)

    notes, promise = [], None
    if target_mae is not None and study is not None:
        if max_error is None and (certified or _has_paper_scale(study[ERROR])):
            max_error = _infer_max_error(study[ERROR])
            notes.append(f"Assuming that no seed can add more than {max_error:g}; see --max-error.")
        promise = Promise(target_mae, confidence, certified, max_error)

    # Equal scores go by their question, so that the order of the rows does not count.
    rows = table.values.reset_index(drop=True)
    order = rows.sort_values([n for n in ("question", "photo") if n in rows], kind="stable").index
    scores = rows[SCORE + method]
    result = plan(
        scores.fillna(NO_SEED)[order],
        budget=budget,
        promise=promise,
        calibration=study,
        method=method,
    )
    decisions = result.decisions[np.argsort(order)]

    notes.append(f"{result.review_count:,} reviews for {len(rows):,} questions, by {method}.")
    if unscored_count := int(scores.isna().sum()):
        notes.append(f"{unscored_count:,} questions have no score, so no seed; they go first.")
    if promise and result.threshold is not None:
        notes.append(f"Scores up to {result.threshold:.6g} are accepted, for {promise}.")
    if result.expected_without is not None:
        after = (
            "no seed is accepted" if result.expected_with is None else f"{result.expected_with:.3g}"
        )
        notes.append(
            f"Expected MAE: {result.expected_without:.3g} without the plan; {after} with it."
        )
    if study is not None:
        notes.append(f"Study: {calibration}, {len(study):,} seeds.")
    decision_columns = [name for name in table.raw.columns if normalize_name(name) == "decision"]
    return table.raw.drop(columns=decision_columns).assign(decision=decisions), notes


def _has_paper_scale(errors: "pd.Series[float]") -> bool:
    """Whether the largest of `errors` is one that the paper's tasks would reach."""
    return _MAX_ANGLE_ERROR / 2 < errors.max() <= _MAX_ANGLE_ERROR


def _infer_max_error(errors: "pd.Series[float]") -> float:
    """That of a scene if every error is 0 or 100, else that of an angle."""
    if errors.isin([0, _MAX_CLASSIFICATION_ERROR]).all() and errors.any():
        return _MAX_CLASSIFICATION_ERROR
    if errors.max() > _MAX_ANGLE_ERROR:
        raise DaerError("--certified needs --max-error, the largest error that a seed can add")
    return _MAX_ANGLE_ERROR
