"""The rejector network of DAER and its ablations, with its training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from daer_core.evaluation.metrics import amae
from daer_core.methods import dual_loss
from daer_core.nn.layers import Standardize, build_mlp
from daer_core.nn.resumption import TrainingResult
from daer_core.nn.training import train_network
from daer_core.params import RejectorParams
from daer_core.task.method import Variant

# From the numbers of inputs and of outputs to a network, or to None for the usual one.
NetworkFactory = Callable[[int, int], nn.Module | None]


def compute_variant_loss(
    variant: Variant, outputs: Tensor, incorrect: Tensor, bins: Tensor
) -> Tensor:
    """The terms of `dual_loss` that `variant` trains on."""
    if variant == "correctness":
        return dual_loss.compute_correctness_loss(outputs, incorrect)
    if variant == "regression":
        return dual_loss.compute_regression_loss(outputs, bins)
    return dual_loss.dual_loss(outputs, incorrect, bins)


def compute_variant_score(variant: Variant, outputs: Tensor, bin_errors: Tensor) -> Tensor:
    """The factors of `daer_score` that `variant` scores by."""
    if variant == "correctness":
        return outputs[:, 0].double().sigmoid()
    if variant == "regression":
        return dual_loss.compute_expected_error(outputs, bin_errors)
    return dual_loss.daer_score(outputs, bin_errors)


@dataclass(frozen=True)
class Samples:
    """Seeds to learn from. `distances` is what gets binned; `errors` is what a score means."""

    inputs: Tensor
    incorrect: Tensor
    distances: Tensor
    errors: Tensor


class RejectorNetwork(nn.Module):
    """Standardization, then layers with the outputs that `dual_loss` takes.

    Args:
        inputs: The number of inputs.
        params: The size, bins and training.
        variant: DAER or an ablation.
        build: A factory of layers, in place of a multilayer perceptron.
    """

    bin_errors: Tensor

    def __init__(
        self,
        inputs: int,
        params: RejectorParams,
        variant: Variant,
        build: NetworkFactory | None = None,
    ) -> None:
        super().__init__()
        self.params, self.variant = params, variant
        self.scale = Standardize(inputs)
        # Bin 0 holds the seeds that add no error.
        outputs = 2 + params.bins
        custom_layers = build(inputs, outputs) if build else None
        self.has_custom_layers = custom_layers is not None
        self.layers = custom_layers or build_mlp(inputs, params.width, outputs, params.dropout)
        self.register_buffer("bin_errors", torch.zeros(1 + params.bins))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self.scale(inputs))
        return outputs

    @torch.no_grad()
    def score(self, inputs: Tensor) -> Tensor:
        return compute_variant_score(self.variant, self.forward(inputs), self.bin_errors)

    def fit(
        self, get_samples: Callable[[int], Samples], validation: Samples, name: str
    ) -> TrainingResult:
        """Train on `get_samples(epoch)` in each epoch, and keep the best on `validation`."""
        samples = get_samples(0)
        self.scale.fit_statistics(samples.inputs)
        bin_width = float(samples.distances.max().clamp(min=1e-9)) / self.params.bins

        def assign_bins(distances: Tensor) -> Tensor:
            return (distances / bin_width).ceil().long().clamp(max=self.params.bins)

        # A bin stands for the mean error of its seeds, so the score is in the task's own unit.
        self.bin_errors.scatter_reduce_(
            0, assign_bins(samples.distances), samples.errors, "mean", include_self=False
        )
        self.bin_errors.copy_(self.bin_errors.cummax(0).values)

        def prepare_epoch(epoch: int) -> None:
            nonlocal samples
            samples = get_samples(epoch) if epoch else samples

        def compute_batch_loss(rows: Tensor) -> Tensor:
            outputs, bins = self(samples.inputs[rows]), assign_bins(samples.distances[rows])
            return compute_variant_loss(self.variant, outputs, samples.incorrect[rows], bins)

        def compute_validation_amae() -> float:
            return amae(validation.errors.cpu(), self.score(validation.inputs).cpu())

        can_validate = bool(validation.errors.any())
        return train_network(
            self,
            compute_batch_loss,
            len(samples.inputs),
            self.params.training,
            name,
            compute_validation_amae if can_validate else None,
            prepare_epoch,
        )
