"""The Plugin Network (Koperski et al., 2020): AlexNet, with plugins that shift its layers."""

from collections.abc import Collection
from pathlib import Path
from typing import get_args

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.errors import DaerError
from daer_core.evidence import Evidence, column
from daer_core.formats.answers import parse_json
from daer_core.formats.tables import read_text
from daer_core.nn.checkpoints import convert_checkpoint, normalize_imagenet, read_checkpoint
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.features import decode_crops
from daer_core.nn.layers import strip_prefix
from daer_core.tasks.scene import coarse
from daer_core.tasks.scene.model import build_plugin
from daer_core.tasks.scene.params import Layer, PluginParams

LAYERS: tuple[str, ...] = get_args(Layer)
PLUGIN_WIDTH = 256

STORED_SIZE, INPUT_SIZE = 256, 224
_MIDDLE = slice((STORED_SIZE - INPUT_SIZE) // 2, (STORED_SIZE + INPUT_SIZE) // 2)


class PluginNetwork(nn.Module):
    """AlexNet of `width` for `classes`, with a plugin on each layer in `hosts`."""

    def __init__(self, width: int, classes: int, hosts: Collection[str]) -> None:
        super().__init__()
        layers: list[nn.Conv2d | nn.Linear] = [
            nn.Conv2d(3, 64, 11, stride=4, padding=2),
            nn.Conv2d(64, 192, 5, padding=2),
            nn.Conv2d(192, 384, 3, padding=1),
            nn.Conv2d(384, 256, 3, padding=1),
            nn.Conv2d(256, 256, 3, padding=1),
            nn.Linear(9216, width),
            nn.Linear(width, width),
            nn.Linear(width, classes),
        ]
        named = dict(zip(LAYERS, layers, strict=True))
        self.layers = nn.ModuleDict(named)
        self.plugins = nn.ModuleDict(
            {
                name: build_plugin(PLUGIN_WIDTH, len(named[name].weight))
                for name in LAYERS
                if name in hosts
            }
        )
        self._first_host = LAYERS.index(next(iter(self.plugins)))

    def forward(self, pixels: Tensor, seeds: Tensor | None) -> Tensor:
        """The plain pass: one seed for each photo, or none to leave the plugins out."""
        return self._run_remaining_layers(self.encode(pixels), seeds)

    def encode(self, pixels: Tensor) -> Tensor:
        """The output of the first layer that has a plugin."""
        for name in LAYERS[: self._first_host]:
            pixels = self._apply_activation(name, self.layers[name](pixels))
        encoding: Tensor = self.layers[LAYERS[self._first_host]](pixels)
        return encoding

    def respond(self, encoding: Tensor) -> Tensor:
        """The logits under every seed: [photos, seeds, classes]."""
        seeds = torch.arange(coarse.SEED_COUNT, device=encoding.device).repeat(len(encoding))
        logits = self._run_remaining_layers(
            encoding.repeat_interleave(coarse.SEED_COUNT, dim=0), seeds
        )
        return logits.view(len(encoding), coarse.SEED_COUNT, -1)

    def _run_remaining_layers(self, values: Tensor, seeds: Tensor | None) -> Tensor:
        flags = torch.tensor(coarse.PATTERNS, device=values.device).float()
        for index, name in enumerate(LAYERS[self._first_host :]):
            values = self.layers[name](values) if index else values
            if seeds is not None and name in self.plugins:
                shifts = functional.embedding(seeds, self.plugins[name](flags))
                values = values + shifts.view(*shifts.shape, *[1] * (values.ndim - 2))
            values = self._apply_activation(name, values)
        return values

    def _apply_activation(self, name: str, values: Tensor) -> Tensor:
        if name == "linear3":
            return values
        values = values.relu()
        if name in ("conv1", "conv2", "conv5"):
            values = functional.max_pool2d(values, 3, 2)
        if name in ("conv5", "linear1"):
            values = functional.dropout(values.flatten(1), training=self.layers.training)
        return values


def load_plugin_network(weights: Tensors) -> PluginNetwork:
    """Build the network around `weights`, without copying them."""
    state = strip_prefix(weights, "model")
    hosts = {key.split(".")[0] for key in strip_prefix(state, "plugins")}
    width, classes = (len(state[f"layers.{name}.bias"]) for name in ("linear1", "linear3"))
    with torch.device("meta"):
        network = PluginNetwork(width, classes, hosts)
    network.load_state_dict(state, assign=True)
    return network.to(get_current_device()).eval()


def decode_scene_crops(views: pd.DataFrame, root: Path) -> Tensors:
    """Return the centre square of each of the `views` under `root`."""
    return decode_crops(views, root, crop=(STORED_SIZE, lambda box: box))


class CropLoader:
    """Normalized network inputs for rows of an `Evidence`."""

    def __init__(self, evidence: Evidence) -> None:
        self._stored, self._views = evidence.features["crop"], column(evidence.questions, "view")

    def load_centred(self, rows: Tensor) -> Tensor:
        return normalize_imagenet(
            fetch_rows(self._stored, self._views[rows])[..., _MIDDLE, _MIDDLE]
        )

    def load_augmented(self, rows: Tensor) -> Tensor:
        """A random crop of each photo, mirrored half the time."""
        corners = torch.randint(STORED_SIZE - INPUT_SIZE + 1, (len(rows), 2)).tolist()
        whole = zip(fetch_rows(self._stored, self._views[rows]), corners, strict=True)
        crops = torch.stack(
            [photo[:, y : y + INPUT_SIZE, x : x + INPUT_SIZE] for photo, (x, y) in whole]
        )
        mirrored = torch.rand(len(rows), 1, 1, 1, device=crops.device) < 0.5
        return normalize_imagenet(torch.where(mirrored, crops.flip(3), crops))


def _map_layer_names(hosts: list[str]) -> dict[str, str]:
    """A published plugin is known by its place in the configuration, not by its layer."""
    return {f"layers.{name}": name for name in LAYERS} | {
        f"plugins.{name}.{step}": f"plugin{index}.{step}"
        for index, name in enumerate(hosts)
        for step in (0, 2, 4, 6)
    }


def load_plugin_checkpoint(params: PluginParams, path: Path, examples: Evidence) -> Tensors:
    """Convert the published state dict at `path`, for the classes of `examples`."""
    published = read_checkpoint(path)
    hosts = _read_plugin_hosts(path.with_name("conf.json")) or (
        list(LAYERS) if f"plugin{len(LAYERS) - 1}.0.weight" in published else list(params.plugins)
    )
    with torch.device("meta"):
        network = PluginNetwork(params.width, len(examples.metadata["classes"]), hosts)
    state = convert_checkpoint(published, _map_layer_names(hosts), network, path)
    return {f"model.{key}": value for key, value in state.items()}


def _read_plugin_hosts(path: Path) -> list[str]:
    if not path.exists():
        return []
    configuration = parse_json(read_text(path), str(path))
    hosts = configuration.get("plugins") if isinstance(configuration, dict) else None
    if not isinstance(hosts, dict) or not set(hosts) <= set(LAYERS):
        raise DaerError(f"{path}: `plugins` must map layers, from conv1 to linear3, to their sizes")
    return list(hosts)
