"""Methods that need no training."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from daer_core.evaluation.metrics import Floats
from daer_core.evidence import Evidence
from daer_core.task.method import Method, Seeds


class RandomBaseline(Method):
    """A constant score, whose AMAE is that of a random order."""

    def score(self, evidence: Evidence, seeds: Seeds) -> Floats:
        return np.zeros(len(seeds))


@dataclass(frozen=True)
class ResponseBaseline(Method):
    """The statistic `name` of the task model's response, such as its entropy."""

    name: str

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return evidence.gather_response(self.name, seeds)


@dataclass(frozen=True)
class PrecomputedBaseline(Method):
    """`scores` that were computed with the study's seeds, and share their index."""

    scores: "pd.Series[float]"

    def score(self, evidence: Evidence, seeds: Seeds) -> Floats:
        return np.asarray(self.scores.loc[seeds.index], np.float64)
