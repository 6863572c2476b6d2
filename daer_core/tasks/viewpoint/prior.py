"""The prior over the gold click, and over the true pose given each gold click.

A locator predicts the keypoint's position. A second viewpoint network, which unlike the task
model also trains on the study's other folds, predicts the pose that each position implies.
"""

from dataclasses import dataclass, field
from functools import cache

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.evidence import Evidence, Lesson, column
from daer_core.methods.fusion import NO_ANSWER, pad_answers
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device, map_batches
from daer_core.nn.layers import (
    Dropout,
    Standardize,
    compute_softmax,
    load_module,
    merge_state_dicts,
    strip_prefix,
)
from daer_core.nn.training import train_network
from daer_core.params import MlpConfig
from daer_core.task.prior import PRECOMPUTED, GoldPrior
from daer_core.tasks.viewpoint.costs import COARSE_CELLS, compute_click_costs
from daer_core.tasks.viewpoint.keypoints import GRID, KEYPOINTS, MIRRORED, REVERSED
from daer_core.tasks.viewpoint.model import (
    FlipAugmentedSamples,
    ViewpointNetwork,
    build_network,
    train_viewpoint_network,
)
from daer_core.tasks.viewpoint.params import PriorParams

# Poses at evenly spread quantiles of each angle, paired as a lattice, stand in for sampling.
_POSE_COUNT = 12
_QUANTILES = (
    torch.outer(torch.tensor([1, 5, 7]), torch.arange(_POSE_COUNT)) % _POSE_COUNT + 0.5
) / _POSE_COUNT
_QUESTION_BATCH_SIZE = 24
# Fine-tuning starts this far from the shared locator toward new random weights. From the shared
# one itself, the locators would overfit, and be too alike to gain from their ensemble.
_REINITIALIZED_SHARE = 0.7


class Locator(nn.Module):
    """Predicts where each keypoint of a vehicle lies, from the task model's features."""

    neighbours: Tensor

    def __init__(self, head: MlpConfig, features: Tensors) -> None:
        super().__init__()
        _, _, patches, patch_width = features["patches"].shape
        summary_width = features["summary"].shape[-1]
        self.side = round(patches**0.5)
        self.summary_scale, self.patch_scale = Standardize(summary_width), Standardize(patch_width)
        self.whole = nn.Linear(summary_width, head.width)
        self.patch = nn.Linear(patch_width, head.width)
        self.position_embedding = nn.Parameter(torch.zeros(patches, head.width))
        self.dropout = Dropout(head.dropout)
        self.maps = nn.Conv2d(head.width, len(KEYPOINTS), 3)
        # Each tap's patch for each output, with the border replicated.
        lines = (torch.arange(self.side) + torch.arange(-1, 2)[:, None]).clamp(0, self.side - 1)
        neighbours = lines[:, None, :, None] * self.side + lines[:, None]
        self.register_buffer("neighbours", neighbours.view(-1, patches), persistent=False)

    def forward(self, summary: Tensor, patches: Tensor, kinds: Tensor) -> Tensor:
        """Logits of each object's `kinds`, on the patches' grid: [objects, kinds, side, side]."""
        # Whole channels are dropped, since neighbouring patches would fill in for each other.
        # Scaling the weights is far less work than scaling every patch.
        weight = self.patch.weight * self.dropout(self.patch_scale.scale)
        bias = self.patch.bias - weight @ self.patch_scale.mean
        whole = self.whole(self.dropout(self.summary_scale(summary))) + bias
        hidden = functional.linear(patches.float(), weight).add_(self.position_embedding)
        hidden = hidden.add_(whole[:, None]).relu_()
        # The convolution, for these kinds alone: a product for each tap, summed over neighbours.
        filters = functional.embedding(kinds, self.maps.weight.flatten(2).mT.flatten(1))
        filters = filters.view(len(kinds), -1, hidden.shape[2])
        filters = filters * self.dropout(torch.ones_like(hidden[:, :1]))
        taps = (hidden @ filters.mT).mT.unflatten(1, (kinds.shape[1], -1))
        maps: Tensor = taps.gather(3, self.neighbours.expand_as(taps)).sum(2)
        assert self.maps.bias is not None
        maps = maps + functional.embedding(kinds, self.maps.bias[:, None])
        return maps.view(*kinds.shape, self.side, self.side)


def upsample_to_grid(maps: Tensor) -> Tensor:
    """Logits [n, side, side] as log-probabilities over the seeds, [n, cells]."""
    stretch = _compute_stretch(maps.shape[-1], maps.device)
    return (stretch.T @ (maps @ stretch)).flatten(1).float().log_softmax(1)


@cache
def _compute_stretch(side: int, device: torch.device) -> Tensor:
    return functional.interpolate(torch.eye(side)[None], GRID.side, mode="linear")[0].to(device)


def train_locator(params: MlpConfig, examples: Evidence, weights: Tensors | None) -> Locator:
    """Train a locator of the size `params` on the gold keypoints of `examples`, from `weights`."""
    samples = FlipAugmentedSamples(examples)
    locator = Locator(params, examples.features).to(get_current_device())
    if weights:
        initial = [parameter.detach().clone() for parameter in locator.parameters()]
        load_module(locator, weights, "locator")
        for parameter, values in zip(locator.parameters(), initial, strict=True):
            parameter.detach().lerp_(values, _REINITIALIZED_SHARE)
    else:
        samples.fit_statistics(locator.summary_scale, locator.patch_scale)
    # An example is an object with all its keypoints, which then share one pass.
    _, objects = samples.views.unique(return_inverse=True)
    count = int(objects.max()) + 1
    crops = (
        objects * samples.count + torch.arange(len(samples), device=objects.device) % samples.count
    )
    all_rows = torch.arange(len(samples), device=crops.device)
    rows_by_crop = pad_answers(crops, all_rows, count * samples.count)

    def compute_batch_loss(batch: Tensor) -> Tensor:
        rows = rows_by_crop[samples.sample_rows(batch)]
        is_keypoint = rows != NO_ANSWER
        width = int(is_keypoint.sum(1).max())
        rows, keypoints = rows[:, :width], is_keypoint[:, :width].flatten().nonzero()[:, 0]
        features = (samples.get_features(name, rows[:, 0]) for name in ("summary", "patches"))
        maps = locator(*features, samples.kinds[rows]).flatten(0, 1).index_select(0, keypoints)
        return functional.nll_loss(upsample_to_grid(maps), samples.gold[rows.flatten()[keypoints]])

    train_network(locator, compute_batch_loss, count, params.training, "keypoint locator")
    return locator


@dataclass(frozen=True)
class KeypointPrior(GoldPrior):
    """The locator's maps, and the loss of each seed against the poses that it implies as gold."""

    searches_once = True

    params: PriorParams
    # By the id of their weights, which each entry keeps alive.
    _networks: dict[int, tuple[Tensors, Locator, ViewpointNetwork]] = field(default_factory=dict)

    def fit(self, lesson: Lesson) -> Tensors:
        return _train_networks(self.params.pose, self.params.locator, lesson.evidence, None)

    def fine_tune(self, weights: Tensors, lesson: Lesson) -> Tensors:
        params, share = self.params, self.params.fine_tuning
        pose, locator = (head.scale_epochs(share) for head in (params.pose, params.locator))
        return _train_networks(pose, locator, lesson.evidence, weights)

    def precompute_predictions(self, weights: Tensors, evidence: Evidence) -> Tensors:
        if not len(evidence):
            return {}
        outputs = self._run_networks(weights, evidence)
        outputs["questions"] = torch.tensor(_encode_question_ids(evidence))
        return {f"{PRECOMPUTED}.{name}": values for name, values in outputs.items()}

    @torch.no_grad()
    def predict(self, weights: Tensors, evidence: Evidence) -> Tensors:
        networks = self._get_or_run_networks(weights, evidence)
        maps = upsample_to_grid(networks["maps"].flatten(0, 1))
        maps = maps.view(len(evidence), -1, GRID.cell_count)
        return {
            "gold": maps[:, 0],
            "maps": maps,
            "poses": networks["poses"],
            "outputs": evidence.response["prediction"],
        }

    def compute_costs(self, prior: Tensors, rows: Tensor, seeds: Tensor, golds: Tensor) -> Tensor:
        return compute_click_costs(prior, rows, seeds, golds)

    def _get_or_run_networks(self, weights: Tensors, evidence: Evidence) -> Tensors:
        if not (precomputed := strip_prefix(weights, PRECOMPUTED)):
            return self._run_networks(weights, evidence)
        known = pd.Index(precomputed.pop("questions").cpu().numpy())
        indices = torch.tensor(known.get_indexer(pd.Index(_encode_question_ids(evidence))))
        results = {
            name: fetch_rows(rows, indices.clamp(min=0)) for name, rows in precomputed.items()
        }
        if (is_new := indices < 0).any():
            for name, values in self._run_networks(weights, evidence.take(is_new)).items():
                results[name][is_new] = values
        return results

    def _run_networks(self, weights: Tensors, evidence: Evidence) -> Tensors:
        """The costly part of the prior, which is small enough to keep."""
        if id(weights) not in self._networks:
            params, features = self.params, evidence.features
            self._networks[id(weights)] = (
                weights,
                load_module(Locator(params.locator, features), weights, "locator"),
                load_module(build_network(params.pose, features), weights, "model"),
            )
        _, locator, network = self._networks[id(weights)]
        views, kinds = column(evidence.questions, "view"), column(evidence.questions, "kind")

        @torch.no_grad()
        def run_batch(rows: Tensor) -> tuple[Tensor, Tensor]:
            distinct, view = views[rows].unique(return_inverse=True)
            summary, patches = (
                fetch_rows(evidence.features[name], distinct).float()
                for name in ("summary", "patches")
            )
            inputs = summary, patches, view, kinds[rows]
            return _predict_maps(locator, *inputs), _predict_poses(network, *inputs)

        order = views.argsort(stable=True)
        parts = map_batches(run_batch, order.split(_QUESTION_BATCH_SIZE), views.device)
        maps, poses = (torch.cat(values)[order.argsort()] for values in zip(*parts, strict=True))
        return {"maps": maps, "poses": poses}


def _train_networks(
    pose: MlpConfig, locator: MlpConfig, examples: Evidence, weights: Tensors | None
) -> Tensors:
    pose_weights = train_viewpoint_network(pose, examples, weights)
    return pose_weights | merge_state_dicts(locator=train_locator(locator, examples, weights))


def _encode_question_ids(evidence: Evidence) -> list[int]:
    """The questions' ids in a form that a tensor can hold."""
    return [int(question[-15:], 16) for question in evidence.questions["question"]]


def _predict_maps(
    locator: Locator, summary: Tensor, patches: Tensor, view: Tensor, kinds: Tensor
) -> Tensor:
    """Logits [n, 4, side, side] of the keypoint's position, and of its three opposites'."""
    opposite = kinds.new_tensor(MIRRORED)
    all_kinds = torch.arange(len(KEYPOINTS), device=kinds.device).expand(len(summary), -1)
    maps: Tensor = locator(summary[:, 0], patches[:, 0], all_kinds)
    if summary.shape[1] > 1:
        maps = (maps + locator(summary[:, 1], patches[:, 1], opposite[all_kinds]).flip(3)) / 2
    reversed_kinds = kinds.new_tensor(REVERSED)[kinds]
    selected = torch.stack(
        [kinds, opposite[kinds], reversed_kinds, opposite[reversed_kinds]], dim=1
    )
    return maps[view[:, None], selected]


def _predict_poses(
    network: ViewpointNetwork, summary: Tensor, patches: Tensor, view: Tensor, kinds: Tensor
) -> Tensor:
    """Likely true poses for gold at each coarse cell, in degrees: [n, cells, poses, 3]."""
    indices = COARSE_CELLS.flatten().to(view.device)

    def predict_amplitudes(flip: int, kinds: Tensor, indices: Tensor) -> Tensor:
        encoding = network.encode(summary[:, flip], patches[:, flip], indices)
        return network.compute_amplitudes(encoding.index_select(0, view), kinds, indices)

    results = compute_softmax(predict_amplitudes(0, kinds, indices) @ network.harmonics)
    if summary.shape[1] > 1:
        mirrored_indices = indices.view(COARSE_CELLS.shape).flip(1).flatten()
        other = predict_amplitudes(1, kinds.new_tensor(MIRRORED)[kinds], mirrored_indices)
        # A mirror negates azimuth and tilt, and so the amplitudes of their sines.
        other[:, :, ::2, other.shape[3] // 2 :] *= -1
        results = results.lerp_(compute_softmax(other @ network.harmonics), 0.5)
    quantiles = _QUANTILES.to(view.device).expand(*results.shape[:2], -1, -1).contiguous()
    return torch.searchsorted(results.cumsum_(3), quantiles).mT.short()
