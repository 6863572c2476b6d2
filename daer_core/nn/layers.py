"""Layers, state dict helpers and confidence scores that several networks share."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor, nn

from daer_core.nn.devices import Tensors, get_current_device

Module = TypeVar("Module", bound=nn.Module)

# Far below this, exponentials are denormal and slow; at this, they no longer count.
_MIN_LOGIT = -60
_MIN_MASK_LENGTH = 2**20


class Standardize(nn.Module):
    """Centre and scale the last dimension by the statistics of the training data."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit_statistics(self, sample: Tensor, max_rows: int = 50_000) -> None:
        rows = sample.flatten(end_dim=-2)
        rows = rows[:: max(1, len(rows) // max_rows)].float()
        std = rows.std(0, correction=0)
        self.mean.copy_(rows.mean(0))
        self.scale.copy_(torch.where(std > 1e-4, 1 / std, 1))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale


class Dropout(nn.Module):
    """Dropout whose mask is a random window of one long mask.

    On a CPU, drawing a new mask can take as long as a small network's products.
    """

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.share:
            return values
        count = values.numel()
        length = max(_MIN_MASK_LENGTH, 2 << count.bit_length())
        start = int(torch.randint(length - count, ()))
        mask = _draw_mask(self.share, length, values.dtype, values.device)
        return values * mask[start : start + count].view_as(values)


@lru_cache(maxsize=8)
def _draw_mask(share: float, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    is_kept = torch.rand(length, generator=torch.Generator().manual_seed(0)) >= share
    return (is_kept / (1 - share)).to(device, dtype)


def build_mlp(inputs: int, width: int, outputs: int, dropout: float) -> nn.Sequential:
    """Two hidden layers of `width` units, with `dropout` after the first."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.ReLU(),
        Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def merge_state_dicts(**modules: nn.Module) -> dict[str, Tensor]:
    """Several modules' weights as one flat mapping, each under its name."""
    return dict(nn.ModuleDict(modules).state_dict())


def strip_prefix(weights: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Return the `weights` under the prefix `name`, without it."""
    prefix = name + "."
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def load_module(module: Module, weights: Mapping[str, Tensor], name: str) -> Module:
    """Load the `weights` under `name` into `module`, for inference on the current device."""
    module.load_state_dict(strip_prefix(weights, name))
    return module.to(get_current_device()).eval()


def compute_softmax(logits: Tensor) -> Tensor:
    """Turn `logits` into probabilities in place. On a CPU, `softmax` takes twice as long."""
    weights = _shift_logits(logits).exp2_()
    return weights.div_(weights.sum(-1, keepdim=True))


def compute_confidence_scores(logits: Tensor) -> tuple[Tensor, Tensors]:
    """The probabilities, with `softmax` (minus the log of the largest) and `entropy`."""
    shifted = _shift_logits(logits.clone())
    probabilities = shifted.exp2()
    total = probabilities.sum(-1)
    probabilities /= total[..., None]
    softmax = total.log()
    entropy = softmax.sub(shifted.mul_(probabilities).sum(-1), alpha=math.log(2))
    return probabilities, {"softmax": softmax, "entropy": entropy}


def _shift_logits(logits: Tensor) -> Tensor:
    """Base-2 logarithms of each probability over the largest, in place."""
    return logits.sub_(logits.amax(-1, keepdim=True)).clamp_(min=_MIN_LOGIT).mul_(1 / math.log(2))
