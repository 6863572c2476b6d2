"""The posterior over gold under one prior, and the next answer that it predicts."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from daer_core.methods.fusion import Likelihoods
from daer_core.nn.devices import Tensors
from daer_core.seeds.space import SeedSpace

REPEAT_RATE = "repeat_rate"
# A target may have no anchor that is on it.
_EPSILON = 1e-30
# Relative to the likeliest gold. Far below it, exponentials are denormal and slow.
_MIN_LOG_LIKELIHOOD = -60


@dataclass(frozen=True)
class Posterior:
    """A batch of cases, each a question with answers of which any subset can be fused.

    Attributes:
        space: The task's seed space.
        parameters: The noise model's, and `REPEAT_RATE`.
        prior: From `GoldPrior.predict`.
        rows: Each case's row in `prior`.
        answers: The seeds as [cases, answers], padded with `NO_ANSWER`.
        outlier_scales: For each answer, its annotator's odds of an outlier over the crowd's.
    """

    space: SeedSpace
    parameters: Tensors
    prior: Tensors
    rows: Tensor
    answers: Tensor
    outlier_scales: Tensor | float = 1

    @cached_property
    def anchors(self) -> Tensor:
        """[cases, anchors]"""
        return self.space.group_candidates()[0].to(self.rows.device).expand(len(self.rows), -1)

    @cached_property
    def golds(self) -> Tensor:
        """The columns that could be gold: the candidates, and then answers that are not."""
        candidates = torch.arange(self.space.candidate_count, device=self.rows.device)
        return self._append_own_columns(candidates.expand(len(self.rows), -1))

    @cached_property
    def rounded_golds(self) -> Tensor:
        """Like `golds`, with the anchors in place of the candidates."""
        return self._append_own_columns(self.anchors)

    def compute_masses(self, is_bought: Tensor) -> Tensor:
        """Return P(gold, whether the crowd is misled), as [cases, 2, golds].

        Only the answers that `is_bought` marks count.
        """
        clear, misled = self._likelihoods.fuse(is_bought, self._repeat_rate)
        weights = self._gold_weights
        if self._own_columns.shape[1]:
            is_excluded = functional.pad(~is_bought, (self.space.candidate_count, 0))
            clear = clear.gather(1, self.golds).masked_fill(is_excluded, -torch.inf)
            weights = weights.masked_fill(is_excluded, 0)
        peak = clear.amax(1, keepdim=True).maximum(misled)
        terms = [(term - peak).clamp_(min=_MIN_LOG_LIKELIHOOD).exp_() for term in (clear, misled)]
        masses = torch.stack([term * weights for term in terms], dim=1)
        return masses.div_(masses.sum((1, 2), keepdim=True))

    def compute_outlier_ratios(self) -> Tensor:
        """Return P(answer | an outlier) / P(answer | on target), for each case's one answer."""
        terms, weights = self._likelihoods, functional.normalize(self._gold_weights, p=1, eps=0)
        on_target = (terms.on_target[:, 0].gather(1, self.golds) * weights).sum(1)
        odds = terms.outlier[:, 0] / on_target.clamp(min=_EPSILON)
        return odds * (1 - terms.outlier_rate) / terms.outlier_rate

    def predict_next_answer(self, masses: Tensor, is_bought: Tensor) -> Tensor:
        """Return P(one more answer, gold) as [cases, anchors, rounded golds].

        Args:
            masses: From `compute_masses`.
            is_bought: What that was given.
        """
        count, groups = self.space.candidate_count, self.space.group_candidates()[1]
        rounded = masses.new_zeros(len(masses), 2, self.anchors.shape[1])
        rounded.index_add_(2, groups.to(masses.device), masses[..., :count])
        clear, misled = torch.cat([rounded, masses[..., count:]], dim=2).split(1, dim=1)

        by_target, outliers = self._next_answers
        by_gold, by_answer = by_target.tensor_split([clear.shape[2]], dim=2)
        repeats = (by_answer * is_bought[:, None]).sum(2)
        if_misled = repeats.where(is_bought.any(1, keepdim=True), outliers)
        if_misled = if_misled / if_misled.sum(1, keepdim=True)
        return torch.mul(by_gold, clear).addcmul_(if_misled[..., None], misled)

    def _append_own_columns(self, columns: Tensor) -> Tensor:
        # Without any, the cases go on sharing one row, which a prior's costs can use.
        return torch.cat([columns, self._own_columns], 1) if self._own_columns.shape[1] else columns

    @cached_property
    def _own_columns(self) -> Tensor:
        has_own_columns = self.prior["gold"].shape[1] > self.space.candidate_count
        return self.answers.clamp(min=0) if has_own_columns else self.answers[:, :0]

    @cached_property
    def _next_answers(self) -> tuple[Tensor, Tensor]:
        """L(anchor | target) for `rounded_golds` and `answers`, and the outliers' distribution."""
        model, seeds = self.space.noise_model, self.anchors[:1]
        targets = torch.cat([self.rounded_golds, self.answers.clamp(min=0)], dim=1)
        on_target = model.compute_on_target(self.parameters, self.prior, self.rows, seeds)
        on_target = on_target.expand(len(targets), -1, -1)
        on_target = on_target.gather(2, targets[:, None].expand(-1, seeds.shape[1], -1))
        outliers = model.compute_outlier(self.parameters, self.prior, self.rows, seeds)
        outliers = outliers / outliers.sum(1, keepdim=True)
        rate = self._likelihoods.outlier_rate
        scale = (1 - rate) / on_target.sum(1, keepdim=True).clamp(min=_EPSILON)
        mixture = (on_target * scale).add_(
            outliers[..., None], alpha=(1 - self._repeat_rate) * rate
        )
        return mixture.div_(mixture.sum(1, keepdim=True)), outliers

    @cached_property
    def _gold_weights(self) -> Tensor:
        weights = self.space.noise_model.compute_prior(self.parameters, self.prior, self.rows)
        return weights.gather(1, self.golds) if self._own_columns.shape[1] else weights

    @cached_property
    def _likelihoods(self) -> Likelihoods:
        model = self.space.noise_model
        terms = Likelihoods.compute(model, self.parameters, self.prior, self.rows, self.answers)
        return replace(terms, outlier=terms.outlier * self.outlier_scales)

    @property
    def _repeat_rate(self) -> float:
        return float(self.parameters[REPEAT_RATE])
