"""The default threshold: the highest at which a bound on the accepted MAE meets the target.

Errors are zero-inflated and heavy-tailed, so a normal bound is too low. This one follows Fay and
Feuer (1997): a gamma distribution with the mean and variance of the accepted errors' sum, after
adding one pseudo-observation. Variance is taken between photos. It is approximate.

The pseudo-observation stands for the errors that the study missed. A study with several large
errors shows their size. Otherwise it is a photo whose seeds all have the largest possible error M.
A study with no error then needs ln(1 / risk) M / target photos, about the minimum for any valid
bound: with fewer, it misses a share target / M of such photos with a probability above the risk.
"""

import numpy as np
import pandas as pd
import scipy

from daer_core.evaluation.metrics import Floats
from daer_core.planning.promise import Promise

# The inverse gamma function is slow, and finer steps change the coverage by about 0.05%.
_MAX_THRESHOLD_COUNT = 2000
# An error is large from this share of the largest possible.
_LARGE_ERROR_SHARE = 0.5
# One or two photos with large errors say too little of their size, and of how they cluster.
_MIN_LARGE_ERROR_PHOTOS = 3
# Without `max_error`, the target is the only scale. An error of 10 targets is large, and the
# largest is taken to be 100: the study must then find errors on 1% of photos, in 230 at 90%.
_LARGE_ERROR_TARGETS, _MAX_ERROR_TARGETS = 10, 100


def find_threshold(study: pd.DataFrame, promise: Promise) -> float:
    """Return the highest first-round score at which the bound meets the target after each round.

    Args:
        study: A row for each seed, with its `error`, its `photo` numbered from 0, and its
            `round`. It is accepted at thresholds from its `score` to below its `until`.
        promise: The target, the confidence, and optionally the largest possible error.
    """
    large_error, max_error = _get_error_scale(promise)
    first = study[study["round"] == 1]
    scores, errors, photos = first["score"].to_numpy(), first["error"].to_numpy(), first["photo"]
    if promise.target_mae >= max(max_error, study["error"].max()):
        return float(scores.max())
    photo_errors = np.bincount(photos, errors).astype(float)
    large_photo_errors = photo_errors[photos[errors >= large_error].unique()]
    typical_photo_error = _compute_size_biased_mean(photo_errors)
    if len(large_photo_errors):
        # Many small errors would otherwise hide the size of the few large ones.
        typical_photo_error = max(typical_photo_error, large_photo_errors.min())
    worst_photo_error = max_error * _compute_size_biased_mean(np.bincount(photos).astype(float))

    thresholds = np.unique(scores)
    thresholds = thresholds[:: -max(1, len(thresholds) // _MAX_THRESHOLD_COUNT)]
    total, variance, accepted = np.stack(
        [
            _sum_accepted(study[study["round"] <= last_round], thresholds, promise.target_mae)
            for last_round in study["round"].unique()
        ],
        axis=1,
    )

    def find_passing(growth_factor: float) -> Floats:
        pseudo_error = typical_photo_error
        if growth_factor * len(large_photo_errors) < _MIN_LARGE_ERROR_PHOTOS:
            pseudo_error = max(pseudo_error, worst_photo_error)
        mean = growth_factor * total + pseudo_error
        scale = (growth_factor * variance + pseudo_error**2) / mean
        bound = scipy.special.gammaincinv(mean / scale, promise.confidence) * scale
        is_passing = bound <= promise.target_mae * growth_factor * accepted
        return np.asarray(thresholds[is_passing.all(axis=0)])

    if len(passed := find_passing(1)):
        return float(passed.max())
    reason = ""
    if len(large_photo_errors) < _MIN_LARGE_ERROR_PHOTOS:
        reason = f"it cannot rule out rare errors of up to {max_error:g}"
        if promise.max_error is None:
            reason += " (assumed; give the largest possible error)"
    raise promise.build_refusal(
        photos.nunique(), lambda growth_factor: bool(len(find_passing(growth_factor))), reason
    )


def _sum_accepted(study: pd.DataFrame, thresholds: Floats, target_mae: float) -> Floats:
    """Return the sum of the accepted errors, its variance, and their count at each threshold."""
    leaving = study[study["until"] < np.inf]
    events = pd.concat([study.assign(sign=1), leaving.assign(sign=-1, score=leaving["until"])])
    events = events.sort_values("score", kind="stable", ignore_index=True)
    # Each event changes the sum of its photo's squared total by a step that can be added up.
    excess = events["sign"] * (events["error"] - target_mae)
    photo_totals = excess.groupby(events["photo"]).cumsum()
    variance_steps = photo_totals**2 - (photo_totals - excess) ** 2
    steps = np.stack([events["sign"] * events["error"], variance_steps, events["sign"]])
    ends = np.searchsorted(events["score"], thresholds, "right") - 1
    return np.asarray(steps.cumsum(axis=1)[:, ends].clip(min=0))


def _get_error_scale(promise: Promise) -> tuple[float, float]:
    """Return the smallest error that counts as large, and the largest possible."""
    if promise.max_error is None:
        return _LARGE_ERROR_TARGETS * promise.target_mae, _MAX_ERROR_TARGETS * promise.target_mae
    return _LARGE_ERROR_SHARE * promise.max_error, promise.max_error


def _compute_size_biased_mean(values: Floats) -> float:
    return float((values**2).sum() / values.sum()) if values.any() else 0.0
