"""Annotators, known only by keyed pseudonyms, and how often each one's answers are outliers.

No gold is needed. Each scored answer has an `outlier_ratio`: how much likelier it is as an outlier
than on target, under the gold prior. An annotator's rate is the mixture weight that explains
their ratios best, shrunk toward the crowd's.
"""

import hmac
import re

import numpy as np
import pandas as pd

PSEUDONYM = r"w[0-9a-f]{16}"
# The crowd's rate weighs as much as this many of an annotator's own answers.
_PSEUDO_ANSWERS = 20
# Expectation-maximization on one weight settles to three digits well within this.
_ITERATION_COUNT = 50


def compute_pseudonym(worker_id: str, key: bytes) -> str:
    """Return the pseudonym of `worker_id` under `key`. A blank or a pseudonym stays as it is."""
    if not worker_id or re.fullmatch(PSEUDONYM, worker_id):
        return worker_id
    return "w" + hmac.new(key, worker_id.casefold().encode(), "sha256").hexdigest()[:16]


def estimate_outlier_rates(marks: pd.DataFrame) -> tuple["pd.Series[float]", float]:
    """Return each annotator's outlier rate, and the crowd's.

    Args:
        marks: The crowd's seeds, with `version`, `question`, `annotator` and `outlier_ratio`.
    """
    # Of an answer's marks, the one that is likeliest on target is the one meant for the question.
    known = marks[(marks["annotator"] != "") & marks["outlier_ratio"].notna()]
    known = known.sort_values("outlier_ratio").drop_duplicates(["version", "question"])
    codes, annotators = pd.factorize(known["annotator"], sort=True)
    ratios, counts = known["outlier_ratio"].to_numpy(), np.bincount(codes)

    crowd_rate = 0.5
    for _ in range(_ITERATION_COUNT):
        shares = crowd_rate * ratios / (crowd_rate * ratios + 1 - crowd_rate)
        crowd_rate = (shares.sum() + 1) / (len(ratios) + 2)
    rates = np.full(len(annotators), crowd_rate)
    for _ in range(_ITERATION_COUNT):
        shares = rates[codes] * ratios / (rates[codes] * ratios + 1 - rates[codes])
        totals = np.bincount(codes, shares) + _PSEUDO_ANSWERS * crowd_rate
        rates = totals / (counts + _PSEUDO_ANSWERS)
    return pd.Series(rates, annotators), crowd_rate


def compute_outlier_scales(marks: pd.DataFrame) -> "pd.Series[float]":
    """Return each annotator's odds of an outlier, as a multiple of the crowd's, from `marks`."""
    if (marks["annotator"] == "").all():
        return pd.Series(dtype=float)
    rates, crowd_rate = estimate_outlier_rates(marks)
    return rates / (1 - rates) * (1 - crowd_rate) / crowd_rate
