"""The standard error of a mean over runs, which may share a seeder or a rejector."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from daer_core.evaluation.metrics import Floats

# A run named `a/b` combines level a of one factor with level b of another.
_FACTOR_SEPARATOR = "/"


def find_crossed_levels(run_names: Sequence[object]) -> pd.MultiIndex | None:
    """Return each run's two levels, if all `run_names` are `a/b` and both factors vary."""
    parts = [str(name).rpartition(_FACTOR_SEPARATOR) for name in run_names]
    levels = pd.MultiIndex.from_tuples([(first, second) for first, _, second in parts])
    is_crossed = all(separator for _, separator, _ in parts) and min(levels.levshape) > 1
    return levels if is_crossed else None


def compute_crossed_standard_error(values: Floats, levels: pd.MultiIndex) -> Floats:
    """Return the standard error of the mean over runs, under two-way random effects.

    For a x b runs, the variance is (MS_rows + MS_columns - MS_residual) / ab in the mean squares of
    an analysis of variance, with a negative variance component set to 0. Where runs are missing,
    the residual is not subtracted, which overestimates the variance.

    Args:
        values: A row for each run, and a column for each statistic.
        levels: From `find_crossed_levels`.

    >>> levels = find_crossed_levels(["a/x", "a/y", "b/x", "b/y"])
    >>> compute_crossed_standard_error(np.array([[0.0], [8], [6], [14]]), levels).tolist()
    [5.0]
    """
    table = pd.DataFrame(values, levels)
    factors = [table.groupby(level=level) for level in (0, 1)]
    residual_variance = np.zeros(values.shape[1])
    row_count, column_count = levels.levshape
    if len(table) == row_count * column_count:
        residuals = values + values.mean(axis=0)
        residuals -= sum(factor.transform("mean").to_numpy() for factor in factors)
        degrees_of_freedom = (row_count - 1) * (column_count - 1)
        residual_variance = (residuals**2).sum(axis=0) / degrees_of_freedom / len(table)
    effect_variances = [
        np.maximum(factor.mean().var().to_numpy() / factor.ngroups - residual_variance, 0)
        for factor in factors
    ]
    return np.asarray(np.sqrt(residual_variance + sum(effect_variances)))
