"""The paper's metrics (equations 1 to 3) on plain arrays. A higher score is rejected first.

Seeds with equal scores share their errors equally, so no result depends on the order of rows.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from daer_core.errors import DaerError

Floats = NDArray[np.float64]


def additional_error(candidate_loss: ArrayLike, gold_loss: ArrayLike) -> Floats:
    """Return `candidate_loss` minus `gold_loss`, clipped at 0.

    >>> additional_error([30, 5], [10, 10])
    array([20.,  0.])
    """
    excess: Floats = np.maximum(np.subtract(candidate_loss, gold_loss, dtype=np.float64), 0)
    return excess


def mae_curve(errors: ArrayLike, scores: ArrayLike) -> Floats:
    """The mean additional error of the k lowest-scored seeds, for k from 1 to N.

    Args:
        errors: The additional error of each seed.
        scores: The score of each seed.

    >>> mae_curve([0, 6, 0], scores=[0.1, 0.9, 0.2])
    array([0., 0., 2.])
    """
    curve = sort_errors_by_score(errors, scores)
    np.cumsum(curve, out=curve)
    curve /= np.arange(1, len(curve) + 1, dtype=np.float64)
    return curve


def amae(errors: ArrayLike, scores: ArrayLike) -> float:
    """The area under `mae_curve(errors, scores)`. A constant score gives the mean error.

    >>> amae([0, 0, 9], scores=[1, 2, 3]), amae([0, 0, 9], scores=[5, 5, 5])
    (1.0, 3.0)
    """
    return float(mae_curve(errors, scores).mean())


def share_rejected(errors: ArrayLike, scores: ArrayLike, target_mae: float) -> float:
    """The share of seeds to reject for a target MAE, at the threshold that hindsight would pick.

    Args:
        errors: The additional error of each seed.
        scores: The score of each seed.
        target_mae: The largest mean error of the accepted seeds.

    >>> share_rejected([0, 0, 3, 9], scores=[1, 2, 3, 4], target_mae=1)
    0.25
    """
    return find_rejected_share(mae_curve(errors, scores), target_mae)


def find_rejected_share(curve: Floats, target_mae: float) -> float:
    """Return 1 minus the highest coverage at which `curve` is at most `target_mae`.

    `curve` has the MAE at evenly spaced coverages, of which the last is 1.
    """
    passing_indices = np.flatnonzero(curve <= target_mae * (1 + 1e-12))
    return 1 - (int(passing_indices[-1]) + 1 if len(passing_indices) else 0) / len(curve)


def read_at_coverage(curve: Floats, coverage: ArrayLike) -> Floats:
    """Read a `curve` from `mae_curve` at each `coverage`, the share of seeds accepted."""
    accepted = np.ceil(np.asarray(coverage) * len(curve) - 1e-9).astype(int)
    values: Floats = curve[np.clip(accepted, 1, len(curve)) - 1]
    return values


def sort_errors_by_score(errors: ArrayLike, scores: ArrayLike) -> Floats:
    """Return `errors` in order of `scores`, averaged among equal scores."""
    error, score = validate_arrays(errors, scores)
    ordered = error.take(np.argsort(score))
    # Sorting a second time is several times quicker than gathering the scores.
    sorted_scores = np.sort(score)
    is_new_score = sorted_scores[1:] != sorted_scores[:-1]
    if is_new_score.all():
        return ordered
    starts = np.append(0, np.flatnonzero(is_new_score) + 1)
    sizes = np.diff(starts, append=len(score))
    # Integers add up alike in any order, which floats do not.
    shift = 62 - int(np.frexp(error.max())[1]) - int(sizes.max()).bit_length()
    totals = np.add.reduceat(np.ldexp(ordered, shift, out=ordered).astype(np.int64), starts)
    tied_means: Floats = np.repeat(np.ldexp(totals / sizes, -shift), sizes)
    return tied_means


def validate_arrays(errors: ArrayLike, scores: ArrayLike) -> tuple[Floats, Floats]:
    """Return `errors` and `scores` as float vectors, or raise if they are not valid."""
    error, score = np.asarray(errors, np.float64), np.asarray(scores, np.float64)
    if error.ndim != 1 or error.shape != score.shape:
        raise DaerError(f"need one score for each error, not {score.shape} for {error.shape}")
    if not len(error):
        raise DaerError("there are no seeds")
    if not (error.min() >= 0 and error.max() < np.inf):
        raise DaerError("additional errors must be finite and not negative")
    if np.isnan(score.min()):
        raise DaerError("a score is not a number")
    return error, score
