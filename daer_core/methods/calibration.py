"""Calibration of scores as expected errors: exp(a) x score^b, which keeps their order."""

import torch
from torch import Tensor

from daer_core.nn.optimizers import minimize_lbfgs

UNCALIBRATED = torch.tensor([0.0, 1.0])
# The strength of the priors a = 0 and b = 1, in equivalent harmful seeds.
_PRIOR_WEIGHTS = (2.0, 50.0)


def apply_calibration(scores: Tensor, calibration: Tensor) -> Tensor:
    """Transform `scores` by the (a, b) that `fit_calibration` returned."""
    shift, power = calibration.to(scores.device)
    return scores.pow(power).mul(shift.exp())


def fit_calibration(scores: Tensor, errors: Tensor) -> Tensor:
    """Quasi-Poisson regression, under which the scores add up to nearly the errors' sum."""
    if not len(scores):
        return UNCALIBRATED
    scores, errors = scores.double().cpu(), errors.double().cpu()
    # The errors are zero-inflated and heavy-tailed; this is their size-weighted mean.
    typical_error = errors.square().sum() / errors.sum() if errors.any() else scores.sum()
    # Turning about the scores' centre of mass leaves their sum to the shift alone.
    centre = (scores * scores.log()).sum() / scores.sum()
    parameters = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    def compute_loss() -> Tensor:
        logarithm = parameters[0] + centre + parameters[1].exp() * (scores.log() - centre)
        deviance = (logarithm.exp() - errors * logarithm).sum() / typical_error
        return deviance + (parameters.new_tensor(_PRIOR_WEIGHTS) * parameters**2).sum() / 2

    minimize_lbfgs([parameters], compute_loss)
    shift, power = parameters.detach()[0], parameters.detach()[1].exp()
    return torch.stack([shift + centre * (1 - power), power]).float()
