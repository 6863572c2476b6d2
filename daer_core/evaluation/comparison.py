"""Methods compared on one table of seeds: means over runs, with intervals over photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from daer_core.evaluation import metrics
from daer_core.evaluation.bootstrap import DRAW_COUNT, Integers, Resamples, compute_interval
from daer_core.evaluation.metrics import Floats
from daer_core.evaluation.runs import compute_crossed_standard_error, find_crossed_levels
from daer_core.formats.score_tables import ERROR, SCORE, list_methods

COVERAGES = (0.5, 0.8, 0.95, 1.0)
# Bounds rows x draws, and so the time: a very large table gets fewer draws, down to a tenth.
_MAX_ROW_DRAWS = 2 * 10**8


class EstimateJson(TypedDict):
    """A value and the ends of its 95% interval, or None where they are not finite."""

    value: float | None
    interval: list[float] | None


class PairedComparison(TypedDict):
    """One method's AMAE against another's, on the same resamples."""

    difference: EstimateJson
    ratio: EstimateJson


class MethodSummary(TypedDict):
    """A method's entry in `daer evaluate --json`.

    Attributes:
        amae: The mean over runs.
        se: Its standard error across runs.
        runs: The count of distinct runs.
        interval: The 95% interval of `amae`, over photos.
        excess: `amae` minus the oracle's.
        rejected: The share of seeds to reject by target MAE, with a threshold for each run.
        by_class: The AMAE of each class.
        versus: The comparison with each other method.
    """

    amae: float
    se: float | None
    runs: int
    interval: list[float] | None
    excess: EstimateJson
    rejected: dict[str, float]
    by_class: dict[str, float]
    versus: dict[str, PairedComparison]


@dataclass(frozen=True)
class Estimate:
    """A statistic, and its value in each resample of the photos."""

    value: float
    draws: Floats

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        with np.errstate(divide="ignore", invalid="ignore"):
            return Estimate(float(np.divide(self.value, other.value)), self.draws / other.draws)

    def to_json(self) -> EstimateJson:
        value = self.value if np.isfinite(self.value) else None
        return {"value": value, "interval": compute_interval(self.draws)}


@dataclass(frozen=True)
class _Run:
    errors: Floats
    scores: Floats
    rows: Integers
    # Runs that differ only in another method's training are one run of this method.
    indices: list[int]

    @property
    def copies(self) -> int:
        return len(self.indices)


class Comparison:
    """A table with `additional_error` and `score_<method>`; `photo`, `run`, `class` are optional.

    Runs named `a/b`, such as `seeder_0/rejector_1`, are a crossed design, and not independent.

    >>> table = pd.DataFrame({"additional_error": [0, 0, 9], "score_mine": [1, 2, 3]})
    >>> Comparison(table).amae("mine").value
    1.0
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table.reset_index(drop=True)
        self.methods = list_methods(table)
        self._resamples = Resamples.from_photos(
            self._get_photo_ids(),
            int(np.clip(_MAX_ROW_DRAWS / len(table), DRAW_COUNT // 10, DRAW_COUNT)),
        )
        grouped = self.table.groupby("run").indices if "run" in table else {0: self.table.index}
        self._rows = [np.asarray(rows, np.int64) for rows in grouped.values()]
        self._crossed_levels = find_crossed_levels(list(grouped))
        self._get_runs = cache(self._find_runs)
        self._amae: dict[str | None, Estimate] = {}

    def amae(self, method: str | None) -> Estimate:
        """The mean over runs of `method`; None is the oracle, which scores by the true error."""
        if method not in self._amae:
            self._amae[method] = self._estimate_over_runs(
                method,
                lambda run, draws: (
                    metrics.amae(run.errors, run.scores),
                    draws.compute_amae(run.errors, run.scores),
                ),
            )
        return self._amae[method]

    def compute_standard_error(self, method: str) -> float | None:
        """That of the AMAE of `method` across runs; None if it has only one distinct run."""
        if self.count_runs(method) == 1:
            return None
        amaes = [[metrics.amae(run.errors, run.scores)] for run in self._get_runs(method)]
        return self._compute_standard_errors(method, np.array(amaes)).item()

    def count_runs(self, method: str) -> int:
        return len(self._get_runs(method))

    def mean_error(self) -> float:
        """The mean additional error of all seeds, averaged over runs."""
        return self._average_over_runs(None, lambda run: run.errors.mean()).item()

    def share_rejected(self, method: str, target: float) -> float:
        """The share that `method` rejects for the MAE `target`, with a threshold for each run."""
        return self._average_over_runs(
            method, lambda r: metrics.share_rejected(r.errors, r.scores, target)
        ).item()

    def compute_curve(self, method: str, coverages: Floats) -> tuple[Floats, Floats]:
        """The MAE of `method` at `coverages`, and its standard error (0 for a single run)."""
        runs = self._get_runs(method)
        curves = [
            metrics.read_at_coverage(metrics.mae_curve(r.errors, r.scores), coverages) for r in runs
        ]
        error = self._compute_standard_errors(method, np.array(curves))
        return np.average(curves, axis=0, weights=[run.copies for run in runs]), error

    def compute_thresholds(self, method: str, coverages: Floats) -> Floats:
        """The highest score that `method` accepts at each of `coverages`."""
        return self._average_over_runs(
            method, lambda run: metrics.read_at_coverage(np.sort(run.scores), coverages)
        )

    def estimate_accepted_means(self, method: str, coverage: float) -> tuple[Estimate, Estimate]:
        """The mean score and the mean error of the seeds that `method` accepts at `coverage`."""

        def estimate_mean(field: str) -> Estimate:
            def measure_run(run: _Run, draws: Resamples) -> tuple[float, Floats]:
                accepted = run.scores <= metrics.read_at_coverage(np.sort(run.scores), coverage)
                values = getattr(run, field)[accepted]
                return values.mean(), draws.select_rows(np.flatnonzero(accepted)).compute_mean(
                    values
                )

            return self._estimate_over_runs(method, measure_run)

        return estimate_mean("scores"), estimate_mean("errors")

    def compute_amae_by_class(self, method: str) -> dict[str, float]:
        """The AMAE of `method` within each `class`; empty without that column."""
        if "class" not in self.table:
            return {}
        classes = self.table["class"].astype(str).to_numpy()
        amae_by_class: dict[str, list[float]] = {}
        for run in self._get_runs(method):
            for name, rows in pd.Series(run.rows).groupby(classes[run.rows]).indices.items():
                value = metrics.amae(run.errors[rows], run.scores[rows])
                amae_by_class.setdefault(str(name), []).extend([value] * run.copies)
        return {name: float(np.mean(amae_by_class[name])) for name in sorted(amae_by_class)}

    def summarize_methods(self, targets: Sequence[float] = ()) -> dict[str, MethodSummary]:
        """Return what `daer evaluate --json` prints, with rejected shares for these `targets`."""
        return {
            method: {
                "amae": self.amae(method).value,
                "se": self.compute_standard_error(method),
                "runs": self.count_runs(method),
                "interval": compute_interval(self.amae(method).draws),
                "excess": (self.amae(method) - self.amae(None)).to_json(),
                "rejected": {
                    f"{target:g}": self.share_rejected(method, target) for target in targets
                },
                "by_class": self.compute_amae_by_class(method),
                "versus": {
                    other: {
                        "difference": (self.amae(method) - self.amae(other)).to_json(),
                        "ratio": (self.amae(method) / self.amae(other)).to_json(),
                    }
                    for other in self.methods
                    if other != method
                },
            }
            for method in self.methods
        }

    def _get_photo_ids(self) -> Any:
        for name in ("photo", "question"):
            if name in self.table:
                return self.table[name]
        # Each row stands for itself, numbered by content so that row order does not count.
        hashes = pd.util.hash_pandas_object(self.table[sorted(self.table.columns)], index=False)
        return hashes.rank(method="first")

    def _find_runs(self, method: str | None) -> list[_Run]:
        errors = self.table[ERROR].to_numpy(float)
        scores = errors if method is None else self.table[SCORE + method].to_numpy(float)
        if len(self._rows) == 1:
            return [_Run(errors, scores, self._rows[0], [0])]
        content = pd.DataFrame({"e": errors, "s": scores, "p": self._resamples.unit_of_row})
        hashes = pd.util.hash_pandas_object(content, index=False).to_numpy()
        indices_by_hash: dict[int, list[int]] = {}
        for index, rows in enumerate(self._rows):
            indices_by_hash.setdefault(int(hashes[rows].sum()), []).append(index)
        runs = []
        for indices in indices_by_hash.values():
            rows = self._rows[indices[0]]
            runs.append(_Run(errors[rows], scores[rows], rows, indices))
        return runs

    def _compute_standard_errors(self, method: str, values: Floats) -> Floats:
        """`values` has a row for each distinct run of `method`."""
        if len(values) == 1:
            return np.zeros(values.shape[1])
        if self._crossed_levels is None:
            return np.asarray(values.std(axis=0, ddof=1) / len(values) ** 0.5)
        all_values = np.empty((len(self._rows), values.shape[1]))
        for run, run_values in zip(self._get_runs(method), values, strict=True):
            all_values[run.indices] = run_values
        return compute_crossed_standard_error(all_values, self._crossed_levels)

    def _average_over_runs(self, method: str | None, measure: Callable[[_Run], Any]) -> Floats:
        runs = self._get_runs(method)
        values = [measure(run) for run in runs]
        return np.asarray(np.average(values, axis=0, weights=[run.copies for run in runs]))

    def _estimate_over_runs(
        self, method: str | None, measure: Callable[[_Run, Resamples], tuple[float, Floats]]
    ) -> Estimate:
        runs = self._get_runs(method)
        values, draws = zip(
            *(measure(run, self._resamples.select_rows(run.rows)) for run in runs), strict=True
        )
        copies = np.array([run.copies for run in runs])
        # A draw that holds none of a run's photos leaves that run out.
        with np.errstate(invalid="ignore"):
            means = copies @ np.nan_to_num(draws) / (copies @ np.isfinite(draws))
        return Estimate(float(np.average(values, weights=copies)), means)
