"""A threshold with a finite-sample guarantee, by Learn-then-Test (Angelopoulos et al., 2021).

The accepted MAE is above the target exactly if a photo's accepted errors, less the target for
each, have a positive mean. A bet against that, placed photo by photo, multiplies the stake by at
most 1 on average if it is true, so by Markov's inequality a gain of 1/risk refutes it. The risk
is split evenly over the candidate thresholds, and over the scorers.
"""

import numpy as np
import pandas as pd
import scipy

from daer_core.errors import DaerError
from daer_core.evaluation.metrics import Floats
from daer_core.planning.promise import Promise

# The best fraction of capital to bet depends on the unknown variance, so these are averaged.
_BET_FRACTIONS = np.array([0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99])
# Steps of 5%: each further candidate raises the gain that all of them need.
_CANDIDATE_COVERAGES = np.arange(1, 21) / 20


def list_candidate_thresholds(batch_scores: Floats) -> Floats:
    """Return quantiles of `batch_scores`: the guarantee needs them independent of the study."""
    return np.unique(np.quantile(batch_scores, _CANDIDATE_COVERAGES, method="inverted_cdf"))


def find_threshold(study: pd.DataFrame, thresholds: Floats, promise: Promise) -> float:
    """Return the highest of `thresholds` that is certified for each scorer on its own.

    Args:
        study: A row for each seed, with `error`, `photo`, `scorer` and `round`. It is accepted
            at thresholds from its `score` to below its `until`.
        thresholds: The candidates.
        promise: The target, the confidence and the largest possible error.
    """
    if promise.max_error is None:
        raise DaerError("a certified plan needs the largest possible error")
    if study["error"].max() > promise.max_error:
        raise DaerError(f"the study has an error above the largest possible, {promise.max_error:g}")
    if promise.target_mae >= promise.max_error:
        return float(thresholds.max())
    max_photo_excess = study["photo"][study["round"] == 1].value_counts().max() * (
        promise.max_error - promise.target_mae
    )

    # A threshold must pass after every round, so the rounds need no share of the risk.
    subsets = [
        scored[scored["round"] <= last_round]
        for _, scored in study.groupby("scorer")
        for last_round in study["round"].unique()
    ]
    log_gains = np.zeros((len(subsets), len(thresholds), len(_BET_FRACTIONS)))
    for scorer_gains, scored in zip(log_gains, subsets, strict=True):
        photos, excess = pd.factorize(scored["photo"])[0], scored["error"] - promise.target_mae
        for index, threshold in enumerate(thresholds):
            is_accepted = (scored["score"] <= threshold) & (threshold < scored["until"])
            losses = np.bincount(photos, excess * is_accepted) / max_photo_excess
            scorer_gains[index] = np.log1p(-np.outer(_BET_FRACTIONS, losses)).sum(axis=1)
    required_log_gain = np.log(
        study["scorer"].nunique() * len(thresholds) / (1 - promise.confidence)
    )

    def find_passing(growth_factor: float) -> Floats:
        mean_gain = scipy.special.logsumexp(growth_factor * log_gains, axis=2) - np.log(
            len(_BET_FRACTIONS)
        )
        passing_thresholds: Floats = thresholds[(mean_gain >= required_log_gain).all(axis=0)]
        return passing_thresholds

    if not len(passed := find_passing(1)):
        raise promise.build_refusal(
            study["photo"].nunique(), lambda growth_factor: bool(len(find_passing(growth_factor)))
        )
    return float(passed.max())
