"""The authors' viewpoint rejector: a copy of Click-Here with two more layers, all of it trained.

It learns from uniformly random clicks on augmented crops of the training list, whose errors the
task model gives live, and stops on the real clicks of the other folds.
"""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from daer_core.data.photos import Box
from daer_core.evidence import Evidence, Lesson, column
from daer_core.methods.rejector import compute_variant_loss, compute_variant_score
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.features import decode_crops
from daer_core.nn.layers import merge_state_dicts
from daer_core.nn.training import train_network
from daer_core.task.method import Rejector, Seeds, Variant
from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.dataset import ANGLES
from daer_core.tasks.viewpoint.keypoints import KEYPOINTS
from daer_core.tasks.viewpoint.params import ClickHereRejectorParams
from daer_core.tasks.viewpoint.published.network import (
    CROP_SIZE,
    ClickBatch,
    ClickHere,
    Encoding,
    compute_click_maps,
    load_click_here,
)

# The signed difference of two Larochelle distances, from -100 to 100.
_BINS = 200
_BLUR_SIGMA, _BLUR_REACH = 3, 5

# How far an edge of the box may move, as a share of the box.
_MARGIN = 0.2
_SPAN = 1 + 2 * _MARGIN
_GREY = (0.299, 0.587, 0.114)


class ClickHereRejectorNetwork(nn.Module):
    """A copy of `model` with two more layers in place of its heads."""

    def __init__(self, model: ClickHere, sees_seed: bool) -> None:
        super().__init__()
        self.model, self.sees_seed = deepcopy(model).requires_grad_(), sees_seed
        del self.model.heads
        self.extra = nn.Sequential(
            nn.Linear(model.width, model.width),
            nn.ReLU(),
            nn.Linear(model.width, len(KEYPOINTS) * (1 + _BINS)),
        )

    def forward(self, encoding: Encoding, kinds: Tensor, positions: Tensor) -> Tensor:
        """The outputs for each row's own keypoint class, as `dual_loss` takes them."""
        hidden = self.model.compute_hidden(
            encoding, kinds, compute_click_maps(positions) * self.sees_seed
        )
        incorrect, bins = self.extra(hidden).float().tensor_split([len(KEYPOINTS)], dim=1)
        rows = torch.arange(len(kinds), device=kinds.device)
        return torch.column_stack(
            [incorrect[rows, kinds], bins.unflatten(1, (-1, _BINS))[rows, kinds]]
        )


class ClickHereRejector(Rejector):
    """One `variant`, started from the task `model`'s weights and trained on `training`."""

    def __init__(
        self, params: ClickHereRejectorParams, variant: Variant, model: Tensors, training: Evidence
    ) -> None:
        self._params, self._variant, self._training = params, variant, training
        self._model = load_click_here(model)

    def select_validation(self, questions: pd.DataFrame) -> NDArray[np.bool_]:
        """Hold out all of the other folds, since the training list is what it trains on."""
        return np.ones(len(questions), bool)

    def fit(self, training: Lesson, validation: Lesson) -> None:
        self._network = ClickHereRejectorNetwork(self._model, self._variant != "no_seed").to(
            get_current_device()
        )
        gold, poses = ClickBatch.from_gold(self._training), column(self._training.questions, ANGLES)

        def compute_batch_loss(rows: Tensor) -> Tensor:
            crops, kinds, positions = gold[rows]
            around = fetch_rows(self._training.features["around"], gold.views[rows])
            crops, positions = augment_crops(crops, around, positions)
            clicks = torch.rand_like(positions)
            # In bfloat16, near ties would flip, and pass for additional errors.
            with torch.no_grad(), torch.autocast(crops.device.type, enabled=False):
                encoding = self._model.encode(crops)
                answers = [self._model.respond(encoding, kinds, at) for at in (clicks, positions)]
                click_loss, gold_loss = (
                    rotations.compute_geodesic(a.argmax(2), poses[rows]) for a in answers
                )
            outputs = self._network(self._network.model.encode(crops), kinds, clicks)
            return self._compute_loss(
                outputs,
                rotations.to_larochelle_distance(click_loss)
                - rotations.to_larochelle_distance(gold_loss),
            )

        paired = replace(validation, seeds=validation.seeds[validation.seeds["paired"]])
        errors = torch.tensor(paired.get_seed_errors(), device=get_current_device()).float()

        def compute_validation_loss() -> float:
            outputs = self._compute_outputs(paired.evidence, paired.seeds)
            return float(self._compute_loss(outputs, rotations.to_larochelle_distance(errors)))

        self.training_result = train_network(
            self._network,
            compute_batch_loss,
            len(gold),
            self._params.training,
            self._variant,
            compute_validation_loss if len(errors) else None,
        )

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        distances = (torch.arange(_BINS, device=get_current_device()) + 0.5 - _BINS / 2).clamp(
            min=0
        )
        degrees = torch.rad2deg(2 * torch.asin(distances / 100))
        return compute_variant_score(self._variant, self._compute_outputs(evidence, seeds), degrees)

    def get_weights(self) -> Tensors:
        """An ablation's 500 MB would never be read again."""
        return merge_state_dicts(daer=self._network) if self._variant == "daer" else {}

    def _compute_outputs(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return ClickBatch.from_seeds(evidence, seeds).run_network(
            self._network.model.encode, self._network
        )

    def _compute_loss(self, outputs: Tensor, differences: Tensor) -> Tensor:
        bins = (differences.floor() + _BINS / 2).clamp(0, _BINS - 1)
        offsets = torch.arange(_BINS, device=bins.device) - bins[:, None]
        blurred = torch.exp(-((offsets / _BLUR_SIGMA) ** 2) / 2) * (offsets.abs() <= _BLUR_REACH)
        labels = functional.normalize(blurred, p=1)
        return compute_variant_loss(self._variant, outputs, differences > 0, labels)


def decode_click_here_crops(views: pd.DataFrame, root: Path) -> Tensors:
    """Return each of the `views` under `root`, and a wider crop for augmentation."""
    return decode_crops(
        views,
        root,
        crop=(CROP_SIZE, lambda box: box),
        around=(round(CROP_SIZE * _SPAN), _expand_box),
    )


def augment_crops(crop: Tensor, around: Tensor, gold: Tensor) -> tuple[Tensor, Tensor]:
    """Half the boxes get their edges moved, and half turn grey. Also gives gold's new (u, v)."""
    moved, grey = torch.rand(2, len(crop), 1, device=crop.device) < 0.5
    near, far = moved * _MARGIN * (2 * torch.rand(2, len(crop), 2, device=crop.device) - 1)
    extent = 1 + far - near
    affine = torch.cat([torch.diag_embed(extent), (near + far)[..., None]], dim=2) / _SPAN
    with torch.autocast(crop.device.type, enabled=False):
        sampling_grid = functional.affine_grid(affine, list(crop.shape), align_corners=False)
        shifted = functional.grid_sample(around.float(), sampling_grid, align_corners=False)
    pixels = torch.where(moved[..., None, None], shifted, crop)
    brightness = (pixels * pixels.new_tensor(_GREY).view(3, 1, 1)).sum(1, keepdim=True)
    return torch.where(grey[..., None, None], brightness, pixels), ((gold - near) / extent).clamp(
        0, 1
    )


def _expand_box(box: Box) -> Box:
    left, top, right, bottom = box
    across, down = round(_MARGIN * (right - left)), round(_MARGIN * (bottom - top))
    return left - across, top - down, right + across, bottom + down
