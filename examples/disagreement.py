"""A method of your own: a seed is as bad as the study's seeds whose answers were as rare."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from daer_core import OwnMethod
from daer_core.evidence import Evidence, Lesson, column


class Disagreement(OwnMethod):
    def fit(self, training: Lesson, validation: Lesson) -> None:
        """A line from a seed's disagreement to its additional error."""
        found = self._disagreement(training.evidence, training.seeds)
        self.line = np.polynomial.Polynomial.fit(found, training.seeds["additional_error"], 1)

    def score(self, evidence: Evidence, seeds: pd.DataFrame) -> NDArray[np.float64]:
        return np.asarray(self.line(self._disagreement(evidence, seeds)))

    def _disagreement(self, evidence: Evidence, seeds: pd.DataFrame) -> NDArray[np.float32]:
        """The share of a question's possible seeds that would give another answer."""
        answers = evidence.response["prediction"][evidence.rows_of(seeds)]
        given = answers[range(len(seeds)), column(seeds, "seed")]
        return (answers != given[:, None]).any(2).float().mean(1).numpy()
