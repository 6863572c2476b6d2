"""How a click relates to the mask that it aims at: it falls inside, and mostly far from the edge.

    P(click | mask) = (1 - outlier rate) x sigmoid(depth / softness) x centre bias / area
                      + outlier rate

Both terms are densities over the photo, whose area is 1.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.optimizers import minimize_lbfgs
from daer_core.seeds.noise import LabeledAnswers, NoiseModel
from daer_core.tasks.segmentation.params import PROBE_COUNT

# `log_softness` is in raster cells, and `log_sharpness` is that of an exponent on the prior.
_INITIAL = {"log_softness": 0.0, "centre_bias": 0.5, "outlier_logit": -2.5, "log_sharpness": 0.0}
# The initial parameters weigh as much as this many clicks.
_PSEUDO_CLICKS = 5
# The mean relative depth of a point in a disc, about which the centre bias keeps the total.
_MEAN_DEPTH = 0.33
# People cannot aim more finely than this share of the photo.
_MIN_AREA = 0.002
# Masks within about this many IoU points of the best one share its probability of being gold.
_LOSS_TEMPERATURE = 5


class MaskNoiseModel(NoiseModel):
    """The module's model. It reads the prior's `depth` and `area`."""

    def get_initial_parameters(self) -> Tensors:
        return {
            name: torch.tensor([value], device=get_current_device())
            for name, value in _INITIAL.items()
        }

    def fit(self, groups: Iterable[LabeledAnswers]) -> Tensors:
        groups = list(groups)
        initial = self.get_initial_parameters()
        parameters = {name: value.clone().requires_grad_() for name, value in initial.items()}
        count = sum(len(group.rows) for group in groups)

        def compute_loss() -> Tensor:
            drift = torch.cat([parameters[name] - initial[name] for name in initial])
            total = _PSEUDO_CLICKS * drift.square().sum()
            for group in groups:
                columns = list_hypotheses(group.seeds)
                posterior = self.infer_gold(parameters, group.prior, group.rows, group.seeds)
                losses = group.loss[group.rows[:, None], columns]
                total += compute_cross_entropy(posterior, losses).sum()
            return total / (count + _PSEUDO_CLICKS)

        minimize_lbfgs(list(parameters.values()), compute_loss)
        return {name: value.detach() for name, value in parameters.items()}

    def infer_gold(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        """Return log P(gold | one answer) over `list_hypotheses(seeds)`, for the prior's `rows`."""
        likelihoods = self.compute_on_target(parameters, prior, rows, seeds[:, None])[:, 0]
        likelihoods = likelihoods + parameters["outlier_logit"].sigmoid()
        logits = prior["gold"][rows] * parameters["log_sharpness"].exp() + likelihoods.log()
        return logits.gather(1, list_hypotheses(seeds)).log_softmax(1)

    def compute_prior(self, parameters: Tensors, prior: Tensors, rows: Tensor) -> Tensor:
        return (prior["gold"][rows] * parameters["log_sharpness"].exp()).exp()

    def compute_on_target(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        depth, relative_depth = prior["depth"][rows[:, None], seeds].float().unbind(3)
        # The clamp keeps the sigmoid clear of denormal numbers.
        is_inside = (depth / parameters["log_softness"].exp()).clamp(min=-30).sigmoid()
        bias = (parameters["centre_bias"] * (relative_depth.clamp(min=0) - _MEAN_DEPTH)).exp()
        rate = (-parameters["outlier_logit"]).sigmoid()
        return rate * is_inside * bias / (prior["area"][rows, None] + _MIN_AREA)

    def compute_outlier(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        return parameters["outlier_logit"].sigmoid().expand(len(rows), seeds.shape[1])

    def get_outlier_rate(self, parameters: Tensors) -> float:
        return float(parameters["outlier_logit"].sigmoid())


def list_hypotheses(seeds: Tensor) -> Tensor:
    """Return the columns that could be gold, given each of the `seeds` alone: probes, then it."""
    probes = torch.arange(PROBE_COUNT, device=seeds.device).expand(len(seeds), -1)
    return torch.cat([probes, seeds[:, None]], dim=1)


def compute_cross_entropy(log_posterior: Tensor, losses: Tensor) -> Tensor:
    """Return each case's cross-entropy against the hypotheses whose task `losses` are least.

    A case counts by its best IoU: where no mask fits the object, none should be preferred.
    """
    targets = (-losses / _LOSS_TEMPERATURE).softmax(1)
    return -(targets * log_posterior).sum(1) * (1 - losses.amin(1) / 100)
