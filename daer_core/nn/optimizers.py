"""Adam and L-BFGS. The classes of `torch.optim` import its compiler, which takes seconds."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from daer_core.nn.devices import Tensors
from daer_core.params import TrainingConfig

_MAX_LBFGS_ITERATIONS = 40


class Adam:
    """PyTorch's fused Adam or AdamW on `weights`, as `config` says, with its default settings."""

    def __init__(self, weights: Sequence[Tensor], config: TrainingConfig) -> None:
        self._weights, self._config = weights, config
        self._states = [
            (torch.zeros_like(w), torch.zeros_like(w), torch.zeros((), device=w.device))
            for w in weights
        ]

    def get_state(self) -> Tensors:
        """Return the moments and step counts themselves, so that they can be restored in place."""
        return {
            f"{index}.{name}": values
            for index, state in enumerate(self._states)
            for name, values in zip(("exp_avg", "exp_avg_sq", "step"), state, strict=True)
        }

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the weights that have a gradient, and clear it."""
        rows = [
            (weight, weight.grad, *state)
            for weight, state in zip(self._weights, self._states, strict=True)
            if weight.grad is not None
        ]
        weights, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
        adam(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            decoupled_weight_decay=self._config.optimizer == "adamw",
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None


def minimize_lbfgs(parameters: list[Tensor], compute_loss: Callable[[], Tensor]) -> None:
    """Minimize `compute_loss()` over a few `parameters` in place, with nothing to batch."""

    @torch.no_grad()
    def assign_values(values: NDArray[np.float64]) -> None:
        parts = torch.from_numpy(values).split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))

    def evaluate_loss(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        assign_values(values)
        loss = compute_loss()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return loss.item(), _to_vector(list(gradients))

    options = {"maxiter": _MAX_LBFGS_ITERATIONS}
    start = _to_vector(parameters)
    result = scipy.optimize.minimize(
        evaluate_loss, start, method="L-BFGS-B", jac=True, options=options
    )
    assign_values(result.x)


def _to_vector(tensors: list[Tensor]) -> NDArray[np.float64]:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().cpu().numpy()
