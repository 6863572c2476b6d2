"""The promised MAE of accepted seeds, and its preconditions: a large study and no drift."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daer_core.errors import DaerError
from daer_core.evaluation.metrics import Floats

# A study that would fail at this multiple of its size is limited by its errors, not its size.
_MAX_GROWTH_FACTOR = 10_000
# The relative precision of a refusal's count of photos, which is only an estimate.
_GROWTH_TOLERANCE = 0.01
# A large batch always differs significantly, so a smaller distance does not count as drift.
_MIN_DRIFT_DISTANCE = 0.15
# The Kolmogorov-Smirnov coefficient for a false positive rate of 0.001.
_KS_COEFFICIENT = 1.95


class StudyTooSmallError(DaerError):
    """`more_photos` is None if no number of photos like these would do."""

    def __init__(self, message: str, more_photos: int | None) -> None:
        super().__init__(message)
        self.more_photos = more_photos


@dataclass(frozen=True)
class Promise:
    """The population MAE of accepted seeds is at most `target_mae`, with this confidence.

    Attributes:
        target_mae: The bound on the mean additional error.
        confidence: The probability, over studies, that the bound holds.
        certified: Whether to use the finite-sample bound, and not the approximate one.
        max_error: The largest additional error that a seed can have. `certified` needs it,
            and without it a study that has no large error must be larger.
    """

    target_mae: float
    confidence: float = 0.9
    certified: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.target_mae < math.inf:
            raise DaerError(f"the target MAE must be above 0, not {self.target_mae}")
        if self.max_error is not None and not 0 < self.max_error < math.inf:
            raise DaerError(f"the largest possible error must be above 0, not {self.max_error}")
        if not 0.5 <= self.confidence < 1:
            raise DaerError(f"the confidence must be from 0.5 to below 1, not {self.confidence}")

    def __str__(self) -> str:
        kind = "certified " if self.certified else ""
        return (
            f"a {kind}MAE of at most {self.target_mae:g} with {self.confidence * 100:g}% confidence"
        )

    def build_refusal(
        self, photo_count: int, would_pass: Callable[[float], bool], reason: str = ""
    ) -> StudyTooSmallError:
        """Return the error for a study that cannot support this promise.

        Args:
            photo_count: The size of the study.
            would_pass: Whether the study would suffice with its evidence scaled by this factor.
            reason: What the study lacks, other than size.
        """
        prefix = f"a study of {photo_count:,} photos is too small to promise {self}"
        if not would_pass(_MAX_GROWTH_FACTOR):
            return StudyTooSmallError(
                f"{prefix}, and more photos are unlikely to help: even its best-scored seeds "
                "have more error than that; raise the target, or plan by budget",
                None,
            )
        low, high = 1.0, float(_MAX_GROWTH_FACTOR)
        while high / low > 1 + _GROWTH_TOLERANCE:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if would_pass(middle) else (middle, high)
        more_photos = math.ceil(photo_count * (high - 1))
        prefix += f": {reason}" if reason else ""
        return StudyTooSmallError(
            f"{prefix}; it needs about {more_photos:,} more photos, or a higher target, "
            "or a budget",
            more_photos,
        )


def describe_drift(
    batch_scores: Floats, batch_photo_count: int, study_scores: Floats, study_photo_count: int
) -> str | None:
    """Describe the Kolmogorov-Smirnov distance between two samples, if it voids a promise.

    Args:
        batch_scores: The scores of a batch's first answers.
        batch_photo_count: Its sample size, since the seeds of one photo are dependent.
        study_scores: The scores of the study.
        study_photo_count: Its sample size.
    """
    if not len(batch_scores):
        return None
    samples = np.sort(batch_scores), np.sort(study_scores)
    points = np.concatenate(samples)
    batch_cdf, study_cdf = (np.searchsorted(s, points, "right") / len(s) for s in samples)
    index = np.abs(batch_cdf - study_cdf).argmax()
    critical_distance = _KS_COEFFICIENT * np.sqrt(1 / batch_photo_count + 1 / study_photo_count)
    if abs(batch_cdf[index] - study_cdf[index]) <= max(_MIN_DRIFT_DISTANCE, critical_distance):
        return None
    return (
        f"{1 - batch_cdf[index]:.0%} of its first answers score above {points[index]:.3g}, "
        f"against {1 - study_cdf[index]:.0%} of the study's"
    )
