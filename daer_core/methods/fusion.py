"""The posterior over gold, given all of a question's answers.

Mistakes repeat, so answers are not independent given gold. A share `repeat_rate` of the noise
model's outliers has a cause that all answers share, such as a second vehicle in the box. There
the crowd aims at a decoy in place of gold, and one of the answers stands for that decoy:

    P(answers | gold) = (1 - e) x product of L(answer | gold)
                      + mean over i of D(answer i) x product over j != i of L(answer j | answer i)

D is `repeat_rate` times the outlier term, e is its total, and L is the rest of the noise model,
divided by 1 - e. For one answer this is the noise model itself, whatever the rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from daer_core.nn.devices import Tensors
from daer_core.seeds.noise import NoiseModel

# Marks the end of a case's answers, in a tensor that is padded to the longest.
NO_ANSWER = -1
# Until real repeats say otherwise, every other mistake would be made again.
INITIAL_REPEAT_RATE = 0.5
# The initial rate weighs as much as this many mistakes.
_PSEUDO_MISTAKES = 10
_CANDIDATE_RATES = [step / 40 for step in range(1, 40)]


@dataclass(frozen=True)
class Likelihoods:
    """The noise model's terms for several answers to each case.

    Attributes:
        answers: The seeds as [cases, answers], padded with `NO_ANSWER`.
        on_target: [cases, answers, targets].
        pairwise: `on_target` with each of the answers as target, as [cases, answers, answers].
        outlier: [cases, answers].
        outlier_rate: The noise model's.
    """

    answers: Tensor
    on_target: Tensor
    pairwise: Tensor
    outlier: Tensor
    outlier_rate: float
    # By repeat rate. Every subset of the answers shares them.
    _logarithms: dict[float, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def compute(
        cls, model: NoiseModel, parameters: Tensors, prior: Tensors, rows: Tensor, answers: Tensor
    ) -> "Likelihoods":
        """Evaluate `model` on the `answers` to the `rows` of `prior`, for every column."""
        seeds = answers.clamp(min=0)
        on_target = model.compute_on_target(parameters, prior, rows, seeds)
        pairwise = on_target.gather(2, seeds[:, None].expand(-1, seeds.shape[1], -1))
        outlier = model.compute_outlier(parameters, prior, rows, seeds)
        return cls(answers, on_target, pairwise, outlier, model.get_outlier_rate(parameters))

    def select_targets(self, targets: Tensor) -> "Likelihoods":
        """Keep one of the `targets` for each case."""
        selected = self.on_target[torch.arange(len(targets)), :, targets]
        return replace(self, on_target=selected[..., None])

    def fuse(self, is_bought: Tensor, repeat_rate: float) -> tuple[Tensor, Tensor]:
        """Return the logarithms of the two terms of P(answers | gold).

        Args:
            is_bought: Which of the `answers` count.
            repeat_rate: The share of outliers that have a shared cause.

        Returns:
            The term where the crowd aims at gold, as [cases, targets]; and the term where it is
            misled, as [cases, 1].
        """
        misled_rate = repeat_rate * self.outlier_rate
        own_outlier = (1 - repeat_rate) * self.outlier[..., None]
        counts, log_rest = is_bought.sum(1, keepdim=True), math.log1p(-misled_rate)
        weights = is_bought[:, None].to(self.on_target.dtype)
        if repeat_rate not in self._logarithms:
            self._logarithms[repeat_rate] = (self.on_target + own_outlier).log_()
        clear = (weights @ self._logarithms[repeat_rate])[:, 0].add_((1 - counts) * log_rest)

        pairs = (self.pairwise + own_outlier).log() - log_rest
        others = (weights @ pairs)[:, 0] - pairs.diagonal(dim1=1, dim2=2)
        by_decoy = ((repeat_rate * self.outlier).log() + others).masked_fill(~is_bought, -torch.inf)
        misled = by_decoy.logsumexp(1, keepdim=True) - counts.clamp(min=1).log()
        return clear, misled.where(counts > 0, math.log(misled_rate))


def fit_repeat_rate(groups: Sequence[Likelihoods]) -> float:
    """Return the most probable repeat rate, for `groups` whose only target is gold."""

    def compute_log_posterior(rate: float) -> float:
        repeated = _PSEUDO_MISTAKES * INITIAL_REPEAT_RATE
        total = repeated * math.log(rate) + (_PSEUDO_MISTAKES - repeated) * math.log(1 - rate)
        terms = (group.fuse(group.answers != NO_ANSWER, rate) for group in groups)
        return total + sum(float(torch.logaddexp(*pair).sum()) for pair in terms)

    return max(_CANDIDATE_RATES, key=compute_log_posterior)


def pad_answers(rows: Tensor, seeds: Tensor, case_count: int, min_width: int = 1) -> Tensor:
    """Return the `seeds` of each of `case_count` `rows` in order, padded to `min_width` or more.

    >>> pad_answers(torch.tensor([2, 0, 2]), torch.tensor([7, 8, 9]), 3).tolist()
    [[8, -1], [-1, -1], [7, 9]]
    """
    rows, order = rows.sort(stable=True)
    positions = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    width = max(min_width, 1 + int(functional.pad(positions, (0, 1)).max()))
    padded = seeds.new_full((case_count, width), NO_ANSWER)
    padded[rows, positions] = seeds[order]
    return padded
