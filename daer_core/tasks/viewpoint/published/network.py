"""Click-Here CNN (Szeto and Corso, 2017): AlexNet, and an attention that the click steers."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.evidence import Evidence, column
from daer_core.nn.checkpoints import normalize_imagenet
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.layers import strip_prefix
from daer_core.nn.training import compute_in_batches
from daer_core.seeds.grid import normalize_points
from daer_core.tasks.viewpoint.keypoints import GRID, KEYPOINTS, OBJECT_IDS

CROP_SIZE = 227
PATCHES = 13 * 13
_OBJECT_CLASSES = 12
_CAFFE_MEAN = (104, 116.668, 122.678)  # blue, green, red
OBJECT_ID_OF_KIND = [OBJECT_IDS[vehicle] for vehicle, _ in KEYPOINTS]


@dataclass(frozen=True)
class Encoding:
    """All that depends on the photo alone."""

    patches: Tensor  # [objects, 169, channels]
    fused: Tensor  # the whole crop's part of the fusion layer, with its bias


class ClickHere(nn.Module):
    """The published trunk is Caffe's AlexNet; torchvision's is narrower, and takes RGB."""

    def __init__(self, width: int, caffe: bool) -> None:
        super().__init__()
        self.width, self.caffe = width, caffe
        self.channels = 384 if caffe else 256
        self.trunk, self.top = _build_caffe_layers() if caffe else _build_torchvision_layers()
        self.summary = nn.Sequential(
            *(nn.Linear(9216, width), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(width, width), nn.ReLU(), nn.Dropout()),
        )
        self.of_map = nn.Linear(GRID.cell_count, GRID.cell_count)
        self.of_kind = nn.Linear(len(KEYPOINTS), len(KEYPOINTS))
        self.attention = nn.Linear(GRID.cell_count + len(KEYPOINTS), PATCHES)
        self.fusion = nn.Linear(width + self.channels, width)
        # Azimuth, elevation and tilt.
        self.heads = nn.ModuleList(nn.Linear(width, 360 * _OBJECT_CLASSES) for _ in range(3))

    def forward(self, crops: Tensor, kinds: Tensor, positions: Tensor) -> Tensor:
        """The plain pass: one click (u, v) for each crop. Gives [crops, 3, 360]."""
        return self.respond(self.encode(crops), kinds, positions)

    def encode(self, crops: Tensor) -> Encoding:
        if self.caffe:
            pixels = crops.flip(1) - torch.tensor(_CAFFE_MEAN, device=crops.device).view(3, 1, 1)
        else:
            pixels = normalize_imagenet(crops)
        patches = self.trunk(pixels.contiguous(memory_format=torch.channels_last))
        summary = self.summary(self.top(patches).flatten(1))
        fused = functional.linear(summary, self.fusion.weight[:, : self.width], self.fusion.bias)
        return Encoding(patches.flatten(2).mT, fused)

    def compute_hidden(self, encoding: Encoding, kinds: Tensor, maps: Tensor) -> Tensor:
        """The fusion layer's output, which a rejector also builds on."""
        one_hot = functional.one_hot(kinds, len(KEYPOINTS)).float()
        query = torch.cat([self.of_map(maps), self.of_kind(one_hot)], dim=1)
        attended = (self.attention(query).softmax(1)[:, None] @ encoding.patches)[:, 0]
        fused = encoding.fused + functional.linear(attended, self.fusion.weight[:, self.width :])
        return functional.dropout(fused.relu(), training=self.training)

    def respond(self, encoding: Encoding, kinds: Tensor, positions: Tensor) -> Tensor:
        """One click for each object. `Responder` answers all of an object's seeds at once."""
        hidden = self.compute_hidden(encoding, kinds, compute_click_maps(positions))
        logits = torch.stack([head(hidden) for head in self.heads], dim=1)
        by_object = logits.view(len(hidden), 3, _OBJECT_CLASSES, 360)
        rows = torch.arange(len(kinds), device=kinds.device)
        return by_object[rows, :, kinds.new_tensor(OBJECT_ID_OF_KIND)[kinds]]


def compute_click_maps(positions: Tensor) -> Tensor:
    """Each grid point's Chebyshev distance from the click, with x as the first index."""
    distances = (
        torch.arange(GRID.side, device=positions.device) / GRID.side - positions[..., None]
    ).abs()
    return distances[:, 0, :, None].maximum(distances[:, 1, None, :]).flatten(1)


def load_click_here(weights: Tensors) -> ClickHere:
    """Around the given tensors themselves: copying half a gigabyte would be the main cost."""
    state = strip_prefix(weights, "model")
    with torch.device("meta"):
        network = ClickHere(len(state["fusion.bias"]), caffe=len(state["trunk.0.bias"]) == 96)
    network.load_state_dict(state, assign=True)
    return network.to(get_current_device()).eval().requires_grad_(False)


def _build_caffe_layers() -> tuple[nn.Sequential, nn.Sequential]:
    pool, norm = nn.MaxPool2d(3, 2, ceil_mode=True), nn.LocalResponseNorm(5, 1e-4, 0.75, 1)
    trunk = nn.Sequential(
        *(nn.Conv2d(3, 96, 11, stride=4), nn.ReLU(), pool, norm),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(), pool, norm),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
    )
    return trunk, nn.Sequential(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), pool)


def _build_torchvision_layers() -> tuple[nn.Sequential, nn.Sequential]:
    pool = nn.MaxPool2d(3, 2)
    trunk = nn.Sequential(
        *(nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU(), pool),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), pool),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
    )
    return trunk, nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), pool)


@dataclass(frozen=True)
class ClickBatch:
    """Clicks on `stored` crops, as the tensors that Click-Here and its rejector take."""

    stored: Tensor
    views: Tensor
    kinds: Tensor
    positions: Tensor

    @classmethod
    def from_seeds(cls, evidence: Evidence, seeds: pd.DataFrame) -> "ClickBatch":
        """At the exact pixel where the seeds have one, else at the centre of their grid cell."""
        query = evidence.questions.iloc[evidence.rows_of(seeds).cpu().numpy()]
        coordinates = (
            normalize_points(seeds["x"], seeds["y"], query)
            if "x" in seeds
            else GRID.centres[seeds["seed"].to_numpy()]
        )
        positions = torch.tensor(coordinates, dtype=torch.float32, device=get_current_device())
        return cls(
            evidence.features["crop"], column(query, "view"), column(query, "kind"), positions
        )

    @classmethod
    def from_gold(cls, evidence: Evidence) -> "ClickBatch":
        return cls.from_seeds(
            evidence, evidence.questions.rename(columns={"gold_x": "x", "gold_y": "y"})
        )

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return fetch_rows(self.stored, self.views[rows]), self.kinds[rows], self.positions[rows]

    def run_network(
        self,
        encode: Callable[[Tensor], Encoding],
        respond: Callable[[Encoding, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """A network's outputs for every click. Clicks on one object share its encoding."""
        order = self.views.argsort(stable=True)

        def compute_outputs(coordinates: Tensor) -> Tensor:
            rows = order[coordinates]
            views, view = self.views[rows].unique(return_inverse=True)
            encoding = encode(fetch_rows(self.stored, views))
            encoding = Encoding(encoding.patches[view], encoding.fused[view])
            return respond(encoding, self.kinds[rows], self.positions[rows])

        return compute_in_batches(compute_outputs, len(self), 256)[order.argsort()]
