"""The interface of a noise model: how an answer deviates from the seed that it aims at."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from daer_core.nn.devices import Tensors


@dataclass(frozen=True)
class LabeledAnswers:
    """Answers with known gold, and a prior that was not trained on their questions.

    Attributes:
        prior: `GoldPrior.predict` for the questions.
        gold: The gold seed of each question. Where gold is no candidate, the candidate with the
            least loss stands for it.
        rows: The question of each answer.
        seeds: The seed of each answer.
        is_correct: Whether each answer is correct by the task's rule.
        loss: The task's loss for each question and column.
    """

    prior: Tensors
    gold: Tensor
    rows: Tensor
    seeds: Tensor
    is_correct: Tensor
    loss: Tensor


class NoiseModel(ABC):
    """P(answer | target) = on_target(answer, target) + outlier(answer).

    The target is gold, unless the question misleads the whole crowd; `methods/fusion.py` adds
    that. A noise model is stateless: its `parameters` are passed in and returned. In the
    methods below, `prior` is from `GoldPrior.predict`, and `rows` has each case's row in it.
    """

    @abstractmethod
    def get_initial_parameters(self) -> Tensors:
        """Return the parameters for a crowd of which nothing is known."""

    @abstractmethod
    def fit(self, groups: Iterable[LabeledAnswers]) -> Tensors:
        """Fit the parameters to one or more `groups`, shrunk toward the initial ones.

        The groups can be iterated once. With many candidates, keep only a summary of each.
        """

    def compute_prior(self, parameters: Tensors, prior: Tensors, rows: Tensor) -> Tensor:
        """Return weights in proportion to P(gold | photo), as [cases, columns]."""
        return prior["gold"][rows].exp()

    @abstractmethod
    def compute_on_target(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        """Return the first term for `seeds` [cases or 1, answers], with each column as target.

        The result is [cases, answers, columns], or has one case if it does not depend on `rows`.
        """

    @abstractmethod
    def compute_outlier(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        """Return the second term, above 0 and on the scale of the first, as [cases, answers]."""

    @abstractmethod
    def get_outlier_rate(self, parameters: Tensors) -> float:
        """Return the share of all answers that are outliers, above 0 and below 1."""
