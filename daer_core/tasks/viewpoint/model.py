"""The viewpoint task model: Click-Here's design on a frozen backbone, its training and response."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.evidence import Evidence, column
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device, map_batches
from daer_core.nn.layers import (
    Dropout,
    Standardize,
    compute_confidence_scores,
    load_module,
    merge_state_dicts,
)
from daer_core.nn.training import train_network
from daer_core.params import MlpConfig
from daer_core.seeds.grid import Grid
from daer_core.task.model import TaskModel
from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.dataset import ANGLES
from daer_core.tasks.viewpoint.keypoints import GRID, KEYPOINTS, MIRRORED

ALL_SEEDS = slice(None)
# The highest harmonic has a period of 30 degrees, the usual tolerance of a viewpoint.
_HARMONICS = 12
# Spreads the positions over -2 to 2, about the scale of the standardized features.
_POSITION_SCALE = 4
_ATTENTION_WIDTH = 0.08  # of the box
_LABEL_FADES = (5, 3, 3)  # degrees of azimuth, elevation and tilt

# The paper's percentile, found by bisection to 90 / 2**12 degrees.
PERCENTILE, _BISECTION_STEPS = 0.8, 12


class ViewpointNetwork(nn.Module):
    """Gives logits over whole degrees for azimuth, elevation and tilt.

    The logits are sums of a few sines and cosines, so neighbouring angles learn from each other.
    """

    attention: Tensor
    positions: Tensor
    harmonics: Tensor

    def __init__(self, head: MlpConfig, summary_width: int, patches: int, patch_width: int) -> None:
        super().__init__()
        cell_centres = torch.from_numpy(GRID.centres)
        waves = torch.deg2rad(torch.outer(torch.arange(1, _HARMONICS + 1), torch.arange(360.0)))
        self.register_buffer("attention", _compute_attention(patches), persistent=False)
        self.register_buffer("positions", (cell_centres - 0.5) * _POSITION_SCALE, persistent=False)
        self.register_buffer("harmonics", torch.cat([waves.cos(), waves.sin()]), persistent=False)

        self.summary_scale = Standardize(summary_width)
        self.patch_scale = Standardize(patch_width)
        self.whole = nn.Linear(summary_width, head.width)
        self.near = nn.Linear(patch_width, head.width, bias=False)
        # Where a keypoint lies says something different for each kind of keypoint.
        self.kinds = nn.Embedding(len(KEYPOINTS), 3 * head.width)
        # A strong start, or the network learns to ignore the click.
        nn.init.normal_(self.kinds.weight, std=2)
        self.dropout = Dropout(head.dropout)
        self.fusion = nn.Linear(head.width, head.width)
        self.angles = nn.Linear(head.width, 3 * 2 * _HARMONICS)

    def forward(self, summary: Tensor, patches: Tensor, kinds: Tensor, seeds: Tensor) -> Tensor:
        """The plain pass: one seed for each object. Gives [objects, 3, 360]."""
        return self.from_attended(summary, self.attend(patches, seeds), kinds, seeds)

    def attend(self, patches: Tensor, seeds: Tensor) -> Tensor:
        return (self.attention[seeds, None] @ patches.float())[:, 0]

    def from_attended(self, summary: Tensor, near: Tensor, kinds: Tensor, seeds: Tensor) -> Tensor:
        fused = self.whole(self.dropout(self.summary_scale(summary)))
        fused = fused + self.near(self.dropout(self.patch_scale(near)))
        query = self._embed_query(kinds, self.positions[seeds, None])[:, 0]
        return self._run_fusion_layers(fused + query) @ self.harmonics

    def encode(self, summary: Tensor, patches: Tensor, seeds: Tensor | slice = ALL_SEEDS) -> Tensor:
        """All that depends on the photo, at each seed: [objects, seeds, width]."""
        whole: Tensor = self.whole(self.summary_scale(summary))
        attention, scaled = self.attention[seeds], self.patch_scale(patches)
        # Both steps are linear, so the wider one can run on whichever rows are fewer.
        is_coarse = len(attention) < patches.shape[1]
        near: Tensor = self.near(attention @ scaled) if is_coarse else attention @ self.near(scaled)
        return whole[:, None] + near

    def respond(self, encoding: Tensor, kinds: Tensor, seeds: Tensor | slice = ALL_SEEDS) -> Tensor:
        """The logits under the same seeds: [questions, seeds, 3, 360]."""
        return self.compute_amplitudes(encoding, kinds, seeds) @ self.harmonics

    def compute_amplitudes(
        self, encoding: Tensor, kinds: Tensor, seeds: Tensor | slice = ALL_SEEDS
    ) -> Tensor:
        """Like `respond`, before the product with `harmonics`."""
        return self._run_fusion_layers(
            self._embed_query(kinds, self.positions[seeds]).add_(encoding)
        )

    def _embed_query(self, kinds: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self.kinds(kinds).unflatten(1, (3, -1))
        return functional.pad(positions, (1, 0), value=1) @ rows

    def _run_fusion_layers(self, joined: Tensor) -> Tensor:
        hidden = self.dropout(self.fusion(self.dropout(joined.relu_())).relu_())
        amplitudes: Tensor = self.angles(hidden).unflatten(-1, (3, -1))
        return amplitudes


@cache
def _compute_attention(patches: int) -> Tensor:
    """How much each grid cell attends to each patch."""
    cell_centres, centres = GRID.centres, Grid(round(patches**0.5)).centres
    distances = torch.cdist(torch.from_numpy(cell_centres), torch.from_numpy(centres))
    attention = torch.softmax(-((distances / _ATTENTION_WIDTH) ** 2) / 2, dim=1)
    # Denormal weights would slow every product down many times.
    return attention * (attention > 1e-6)


def compute_soft_label_loss(logits: Tensor, poses: Tensor) -> Tensor:
    """Cross-entropy against labels that fade with the distance round the circle."""
    labels = _build_soft_labels(logits.device)[torch.arange(3, device=logits.device), poses]
    return -(labels * logits.float().log_softmax(-1)).sum() / len(logits)


@cache
def _build_soft_labels(device: torch.device) -> Tensor:
    degrees = torch.arange(360, device=device)
    distance = ((degrees - degrees[:, None] + 180) % 360 - 180).abs().clamp(max=90)
    return torch.stack([torch.softmax(-distance / fade, dim=1) for fade in _LABEL_FADES])


class FlipAugmentedSamples:
    """A row for each question and flip; a question's rows are adjacent."""

    def __init__(self, examples: Evidence) -> None:
        self._features = examples.features
        self.count = examples.features["summary"].shape[1]
        views, kinds, gold, poses = (
            column(examples.questions, name) for name in ("view", "kind", "gold", ANGLES)
        )
        self.views = self._interleave_flips(views, views)
        self.kinds = self._interleave_flips(kinds, kinds.new_tensor(MIRRORED)[kinds])
        self.gold = self._interleave_flips(gold, gold.new_tensor(GRID.mirrored_cells)[gold])
        self.poses = self._interleave_flips(poses, rotations.mirror_poses(poses))

    def __len__(self) -> int:
        return len(self.views)

    def sample_rows(self, questions: Tensor) -> Tensor:
        """One of each question's rows, at random."""
        return questions * self.count + torch.randint_like(questions, self.count)

    def get_features(self, name: str, rows: Tensor) -> Tensor:
        crops = self.views[rows] * self.count + rows % self.count
        return fetch_rows(self._features[name].flatten(0, 1), crops)

    def fit_statistics(self, summary: Standardize, patches: Standardize) -> None:
        views = self.views.unique()
        summary.fit_statistics(fetch_rows(self._features["summary"], views))
        patches.fit_statistics(
            fetch_rows(self._features["patches"], views[:: 1 + len(views) // 100])
        )

    def _interleave_flips(self, plain: Tensor, mirrored: Tensor) -> Tensor:
        return torch.stack([plain, mirrored][: self.count], dim=1).flatten(0, 1)


def compute_uncertainties(logits: Tensor) -> Tensors:
    """The paper's three baselines, from `logits` over azimuths."""
    probabilities, scores = compute_confidence_scores(logits)
    return scores | {"percentile": compute_percentile(probabilities)}


def compute_percentile(probabilities: Tensor) -> Tensor:
    """The distance from the circular mean that holds 80% of each row's mass, in degrees."""
    angles = torch.deg2rad(torch.arange(360.0, device=probabilities.device))
    cosine, sine = torch.stack([angles.cos(), angles.sin()]) @ probabilities.T
    # Bin k spreads its mass from k - 0.5 to k + 0.5.
    centre = torch.rad2deg(torch.atan2(sine, cosine)) + 0.5
    up_to, sides = probabilities.cumsum(1).T, centre.new_tensor([[-1], [1]])

    def compute_excess(radius: Tensor) -> Tensor:
        ends = torch.addcmul(centre, sides, radius)
        whole = ends.floor()
        turns = (whole / 360).floor_()
        bins = whole.sub(turns, alpha=360).long()
        below = up_to.gather(0, bins).add_(turns)
        below.addcmul_(ends.sub_(whole).sub_(1), probabilities.T.gather(0, bins))
        return (below[1] - below[0]).sub_(PERCENTILE)

    radius = torch.full_like(centre, 90)
    for step in range(1, 1 + _BISECTION_STEPS):
        radius.sub_(compute_excess(radius).sign_(), alpha=90 / 2**step)
    return radius


def build_network(params: MlpConfig, features: Tensors) -> ViewpointNetwork:
    """Return an untrained network of the size `params`, for the shapes of `features`."""
    _, _, patches, width = features["patches"].shape
    return ViewpointNetwork(params, features["summary"].shape[-1], patches, width)


def train_viewpoint_network(
    params: MlpConfig, examples: Evidence, weights: Tensors | None = None
) -> Tensors:
    """Train a network of the size `params` on `examples` with gold seeds; return its weights.

    It starts from `weights`, if they are given.
    """
    samples = FlipAugmentedSamples(examples)
    network = build_network(params, examples.features).to(get_current_device())
    if weights:
        load_module(network, weights, "model")
    else:
        samples.fit_statistics(network.summary_scale, network.patch_scale)
    # The attention has no weights, so what lies near each gold seed is gathered once.
    patches, golds = examples.features["patches"], samples.gold.view(-1, samples.count)
    near = torch.empty(*golds.shape, patches.shape[-1], device=golds.device)
    for view, rows in _group_by_view(examples).items():
        attention = network.attention[golds[rows].T]
        near[rows] = (attention @ fetch_rows(patches, view).float()).transpose(0, 1)
    near = near.flatten(0, 1)

    def compute_batch_loss(questions: Tensor) -> Tensor:
        rows = samples.sample_rows(questions)
        summary = samples.get_features("summary", rows)
        logits = network.from_attended(summary, near[rows], samples.kinds[rows], samples.gold[rows])
        return compute_soft_label_loss(logits, samples.poses[rows])

    train_network(network, compute_batch_loss, len(examples), params.training, "viewpoint network")
    return merge_state_dicts(model=network)


def _find_maxima(logits: Tensor) -> Tensor:
    # On a CPU, NumPy's argmax is vectorized, and eight times faster than PyTorch's.
    return logits.argmax(-1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(-1))


def _group_by_view(evidence: Evidence) -> dict[int, Tensor]:
    groups = evidence.questions.groupby("view").indices
    return {int(str(view)): torch.as_tensor(rows) for view, rows in groups.items()}


@dataclass(frozen=True)
class ViewpointModel(TaskModel):
    """A `ViewpointNetwork` of the size `params`, with its trained `weights`."""

    params: MlpConfig
    weights: Tensors
    _networks: dict[torch.device, ViewpointNetwork] = field(default_factory=dict)

    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        return self._compute_response(evidence, has_uncertainties=True)

    def compute_predictions(self, evidence: Evidence, candidates: Tensor) -> Tensor:
        return self._compute_response(evidence, has_uncertainties=False)["prediction"]

    def _compute_response(self, evidence: Evidence, has_uncertainties: bool) -> Tensors:
        """Each vehicle is encoded once, for all its keypoints and all their seeds."""
        if (device := get_current_device()) not in self._networks:
            untrained = build_network(self.params, evidence.features)
            self._networks[device] = load_module(untrained, self.weights, "model")
        network, kinds = self._networks[device], column(evidence.questions, "kind")

        def respond_to_question(encoding: Tensor, kind: Tensor) -> Tensors:
            # One angle's logits at a time stay in a CPU's cache.
            azimuth, *others = network.compute_amplitudes(encoding, kind)[0].unbind(1)
            maxima = [_find_maxima(amplitudes @ network.harmonics) for amplitudes in others]
            logits = azimuth @ network.harmonics
            poses = torch.stack([_find_maxima(logits), *maxima], dim=1).short()
            uncertainties = compute_uncertainties(logits) if has_uncertainties else {}
            return {"prediction": poses} | uncertainties

        @torch.no_grad()
        def respond_to_view(group: tuple[int, Tensor]) -> Tensors:
            view, rows = group
            summary, patches = (
                fetch_rows(evidence.features[name], view, 0)[None]
                for name in ("summary", "patches")
            )
            encoding = network.encode(summary, patches)
            results = [respond_to_question(encoding, kind) for kind in kinds[rows].split(1)]
            return {name: torch.stack([row[name] for row in results]) for name in results[0]}

        groups = _group_by_view(evidence)
        parts = list(map_batches(respond_to_view, groups.items(), device))
        order = torch.cat(list(groups.values())).argsort()
        return {name: torch.cat([part[name] for part in parts]).cpu()[order] for name in parts[0]}
