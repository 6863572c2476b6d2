"""Intervals from resampling photos: a photo's seeds are not independent of each other."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike, NDArray

from daer_core.evaluation.metrics import Floats

# Enough for the ends of a 95% interval: 25 draws lie beyond each.
DRAW_COUNT = 1000
# Beyond this many photos, photos are drawn in groups, so that memory stays bounded.
MAX_UNITS = 20_000
# Bounds the segments x draws arrays; the AMAE then changes by less than 0.01%.
_MAX_SEGMENT_COUNT = 4000
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Resamples:
    """How often each photo occurs in each draw. All runs and methods share the same draws."""

    unit_of_row: Integers
    counts: Floats  # units x draws

    @classmethod
    def from_photos(
        cls, photos: ArrayLike, draw_count: int = DRAW_COUNT, random_seed: int = 0
    ) -> "Resamples":
        """Draw `draw_count` resamples of the distinct `photos`, which has an id for each row."""
        codes, names = pd.factorize(pd.Series(photos), sort=True)
        rng = np.random.default_rng(random_seed)
        unit_count = min(len(names), MAX_UNITS)
        counts = np.empty((unit_count, draw_count))
        for draw in range(draw_count):
            counts[:, draw] = np.bincount(
                rng.integers(unit_count, size=unit_count), minlength=unit_count
            )
        return cls(rng.permutation(len(names))[codes] % unit_count, counts)

    def select_rows(self, selected: Integers) -> "Resamples":
        return Resamples(self.unit_of_row[selected], self.counts)

    def sum_by_group(self, values: ArrayLike, groups: Integers) -> Floats:
        """Sum the rows' `values` for each of their `groups` and each draw."""
        weights = np.broadcast_to(np.asarray(values, np.float64), groups.shape)
        used = weights != 0
        by_unit = scipy.sparse.csr_array(
            (weights[used], (groups[used], self.unit_of_row[used])),
            shape=(int(groups.max()) + 1, len(self.counts)),
        )
        return np.asarray(by_unit @ self.counts)

    def compute_mean(self, values: ArrayLike) -> Floats:
        """The mean of `values` in each draw; NaN for a draw that holds none of the rows."""
        single_group = np.zeros(len(self.unit_of_row), np.int64)
        with np.errstate(invalid="ignore"):
            means: Floats = (
                self.sum_by_group(values, single_group)[0] / self.sum_by_group(1, single_group)[0]
            )
        return means

    def compute_amae(self, errors: Floats, scores: Floats) -> Floats:
        """AMAE in each draw; NaN for a draw that holds none of the rows.

        The first k of N ranks weigh C(k) / N together, with C(k) = k (H_N - H_k + 1) and H the
        harmonic numbers. So only the ranks where harmful seeds start and end are needed.
        """
        segments = _assign_segments(errors, scores)
        sizes = self.sum_by_group(1, segments)
        ends = np.cumsum(sizes, axis=0)
        total = ends[-1]
        harmonic = scipy.special.digamma(np.arange(1, total.max() + 2))
        ranks = ends.astype(np.int64)
        weights = np.diff(ends * (harmonic[ranks[-1]] - harmonic[ranks] + 1), axis=0, prepend=0)
        area = (self.sum_by_group(errors, segments) / np.maximum(sizes, 1) * weights).sum(axis=0)
        with np.errstate(invalid="ignore"):
            areas: Floats = area / total
        return areas


def _assign_segments(errors: Floats, scores: Floats) -> Integers:
    """Number the rows by score, joining neighbours whose order cannot change the area."""
    _, ranks, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    harmful = np.bincount(ranks, errors) > 0
    starts = np.append(True, harmful[1:] | harmful[:-1])
    if starts.sum() > _MAX_SEGMENT_COUNT:
        # A very large table is cut into slices, finest where the weights change fastest.
        slices = (np.sqrt(np.cumsum(sizes) / len(scores)) * _MAX_SEGMENT_COUNT).astype(int)
        starts = np.append(True, slices[1:] != slices[:-1])
    return np.asarray((np.cumsum(starts) - 1)[ranks], np.int64)


def compute_interval(draws: Floats, level: float = 0.95) -> list[float] | None:
    """Return the percentile interval at `level`, or None if most `draws` are not finite."""
    finite = draws[np.isfinite(draws)]
    if len(finite) < len(draws) / 2 or not len(finite):
        return None
    # Six digits are more than the draws can tell, and hide the order of the sums.
    return [float(f"{end:.6g}") for end in np.quantile(finite, [(1 - level) / 2, (1 + level) / 2])]
