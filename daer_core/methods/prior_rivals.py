"""Rivals that have the counterfactual score's gold priors, but not its costs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from daer_core.evidence import Evidence, column
from daer_core.methods.counterfactual import Counterfactual
from daer_core.methods.daer import Daer
from daer_core.methods.fusion import NO_ANSWER
from daer_core.nn.devices import Tensors, fetch_rows
from daer_core.task.base import Task
from daer_core.task.method import Method, Seeds

# Bounds the logarithms among the rejector's inputs.
_EPSILON = 1e-9
_SEED_BATCH_SIZE = 64


@dataclass(frozen=True)
class PriorAlone(Method):
    """Minus the log-probability that the seed is gold, under the priors of `method`."""

    method: Counterfactual

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        def score_batch(batch: Evidence, rows: Tensor, columns: Tensor) -> Tensor:
            priors = self.method.predict_priors(batch)
            return -torch.stack([prior["gold"][rows, columns] for prior in priors]).logsumexp(0)

        return evidence.map_seeds(seeds, score_batch)


@dataclass(frozen=True)
class ExpectedDistance(Method):
    """The seed's expected Euclidean distance to gold, under the posterior of `method`."""

    method: Counterfactual

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return evidence.map_seeds(seeds, self._score_batch)

    def _score_batch(self, evidence: Evidence, rows: Tensor, seeds: Tensor) -> Tensor:
        values = self.method.space.get_seed_values(evidence.response)
        priors, scores = self.method.predict_priors(evidence), []
        for cases, given in zip(
            rows.split(_SEED_BATCH_SIZE), seeds[:, None].split(_SEED_BATCH_SIZE), strict=True
        ):
            posteriors = [self.method.create_posterior(prior, cases, given) for prior in priors]
            masses = [each.compute_masses(given != NO_ANSWER).sum(1) for each in posteriors]
            ends = [fetch_rows(values, cases[:, None], c) for c in (given, posteriors[0].golds)]
            scores.append((torch.stack(masses).mean(0) * torch.sub(*ends).norm(dim=2)).sum(1))
        return torch.cat(scores)


class DaerWithPrior(Daer):
    """DAER, with inputs from the gold priors of `method` beside those of the `task`.

    They are the prior's probability of the seed, that of an outlier there, and the seed's
    expected distance to gold. A training question's come from the prior that never saw it.
    """

    def __init__(self, task: Task[Any], method: Counterfactual) -> None:
        super().__init__(task, "daer")
        self._method = method

    @torch.no_grad()
    def _compute_seed_inputs(
        self, evidence: Evidence, rows: Tensor, seeds: Tensor, is_training: bool
    ) -> Tensor:
        inputs = super()._compute_seed_inputs(evidence, rows, seeds, is_training)
        if not is_training:
            return torch.cat([inputs, _describe_priors(self._method, evidence, rows, seeds)], 1)
        extra, folds = inputs.new_zeros(len(rows), 3), column(evidence.questions, "fold")
        by_question = seeds.view(len(evidence), -1)
        for fold in folds.unique().tolist():
            is_in_fold = folds == fold
            own = evidence.drop_labels().take(is_in_fold.cpu())
            extra.view(len(evidence), -1, 3)[is_in_fold] = _describe_priors(
                self._method.select_prior(fold),
                own,
                torch.arange(len(own), device=rows.device),
                by_question[is_in_fold],
            )
        return torch.cat([inputs, extra], dim=1)


def _describe_priors(
    method: Counterfactual, evidence: Evidence, rows: Tensor, seeds: Tensor
) -> Tensor:
    """The three inputs for `seeds` [cases] or [cases, seeds], which answer the `rows`."""
    values = fetch_rows(method.space.get_seed_values(evidence.response), slice(None))
    described = [
        _describe_prior(method, prior, values, rows, seeds.view(len(rows), -1))
        for prior in method.predict_priors(evidence)
    ]
    return (torch.stack(described).mean(0) + _EPSILON).log().view(*seeds.shape, -1)


def _describe_prior(
    method: Counterfactual, prior: Tensors, values: Tensor, rows: Tensor, seeds: Tensor
) -> Tensor:
    """[cases, seeds, 3], where `values` has the seed of each question and column."""
    model, parameters = method.noise_model, method.noise_parameters
    count, cells = method.space.candidate_count, (rows[:, None], seeds)
    weights = model.compute_prior(parameters, prior, torch.arange(len(values), device=rows.device))
    # The root mean square, which the prior's mean and variance give without a pairwise table.
    masses = (weights[:, :count] / weights[:, :count].sum(1, keepdim=True))[:, None]
    mean = masses @ values[:, :count]
    variance = (masses @ (values[:, :count] - mean).square()).sum(2)
    distances = ((values[cells] - mean[rows]).square().sum(2) + variance[rows]).sqrt()
    outliers = model.compute_outlier(parameters, prior, rows, seeds)
    return torch.stack([weights[cells], outliers, distances], dim=2)
