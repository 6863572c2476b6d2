"""The scene task model: a Plugin Network on a frozen backbone, its training and response."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.data.dataset import TRAIN
from daer_core.data.hashing import hash_to_groups
from daer_core.evidence import Evidence, column
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.layers import (
    Dropout,
    Standardize,
    compute_confidence_scores,
    load_module,
    merge_state_dicts,
)
from daer_core.nn.training import train_network
from daer_core.params import MlpConfig
from daer_core.task.model import TaskModel
from daer_core.tasks.scene import coarse
from daer_core.tasks.scene.params import ModelParams

_PHOTO_BATCH_SIZE = 2048


def build_plugin(width: int, outputs: int) -> nn.Sequential:
    """The published plugin: a perceptron with three hidden layers, fed the three flags."""
    sizes = [len(coarse.FLAGS), width, width, width]
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class SceneNetwork(nn.Module):
    """A linear classifier of `classes` on `inputs` features, whose logits a plugin shifts."""

    flags: Tensor

    def __init__(self, params: ModelParams, inputs: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("flags", torch.tensor(coarse.PATTERNS).float(), persistent=False)
        self.scale = Standardize(inputs)
        self.classifier = nn.Sequential(Dropout(params.dropout), nn.Linear(inputs, classes))
        self.plugin = build_plugin(params.plugin_width, classes)

    def forward(self, summary: Tensor, seeds: Tensor) -> Tensor:
        """The plain pass: one seed for each photo."""
        logits: Tensor = self.encode(summary) + self.plugin(self.flags[seeds])
        return logits

    def encode(self, summary: Tensor) -> Tensor:
        """The logits with no seed."""
        logits: Tensor = self.classifier(self.scale(summary))
        return logits

    def compute_shifts(self) -> Tensor:
        shifts: Tensor = self.plugin(self.flags)
        return shifts

    def respond(self, encoding: Tensor) -> Tensor:
        """The logits under every seed: [photos, seeds, classes]."""
        return encoding[:, None] + self.compute_shifts()


class Classifier(nn.Sequential):
    """One hidden layer on a photo's embedding, for the seeding models and the gold prior."""

    def __init__(self, head: MlpConfig, inputs: int, classes: int) -> None:
        super().__init__()
        self.scale = Standardize(inputs)
        self.layers = nn.Sequential(
            Dropout(head.dropout / 2),
            nn.Linear(inputs, head.width),
            nn.GELU(),
            Dropout(head.dropout),
            nn.Linear(head.width, classes),
        )


def get_embeddings(evidence: Evidence, name: str = "summary") -> Tensor:
    """Return the unflipped feature `name` of each question of `evidence`."""
    return fetch_rows(evidence.features[name], column(evidence.questions, "view"), 0)


def train_scene_networks(params: ModelParams, examples: Evidence) -> Tensors:
    """The model, and copies that err on the training list as it would on new photos."""
    groups = _assign_cross_fit_groups(params, examples)
    copies = {
        f"copy_{n}": _train_network(params, examples.take(groups != n)) for n in np.unique(groups)
    }
    return merge_state_dicts(model=_train_network(params, examples), **copies)


@dataclass(frozen=True)
class SceneModel(TaskModel):
    """A `SceneNetwork` of the size `params`, with the `weights` of it and its cross-fit copies."""

    params: ModelParams
    weights: Tensors

    @torch.no_grad()
    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        """A training photo is answered by the copy that was not trained on it."""
        copies = np.char.add("copy_", _assign_cross_fit_groups(self.params, evidence).astype(str))
        names = np.where(evidence.questions["split"] == TRAIN, copies, "model")
        class_seeds = candidates[evidence.metadata["seed_of_class"]]
        embeddings, response = get_embeddings(evidence), {}
        for name in np.unique(names):
            network = load_module(_build_network(self.params, evidence), self.weights, name)
            for rows in torch.from_numpy(np.flatnonzero(names == name)).split(_PHOTO_BATCH_SIZE):
                encoding = network.encode(embeddings[rows])
                logits = network.respond(encoding)
                outputs = compute_confidence_scores(logits)[1] | {
                    "prediction": logits.argmax(2, keepdim=True).short(),
                    "seedless": encoding.softmax(1) @ class_seeds.to(encoding),
                }
                for key, values in outputs.items():
                    if key not in response:
                        shape = (len(evidence), *values.shape[1:])
                        response[key] = values.new_empty(shape, device="cpu")
                    response[key][rows] = values.cpu()
        return response


def _assign_cross_fit_groups(
    params: ModelParams, evidence: Evidence
) -> np.ndarray[Any, np.dtype[np.int64]]:
    return hash_to_groups(evidence.questions["photo"], params.cross_fits, "cross-fit")


def _build_network(params: ModelParams, evidence: Evidence) -> SceneNetwork:
    inputs = evidence.features["summary"].shape[-1]
    return SceneNetwork(params, inputs, len(evidence.metadata["classes"])).to(get_current_device())


def _train_network(params: ModelParams, examples: Evidence) -> SceneNetwork:
    network, photos = _build_network(params, examples), get_embeddings(examples)
    labels, gold = column(examples.questions, "label"), column(examples.questions, "gold")
    network.scale.fit_statistics(photos)

    def compute_classifier_loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(network.encode(photos[rows]), labels[rows])

    train_network(
        network.classifier,
        compute_classifier_loss,
        len(examples),
        params.classifier,
        "scene classifier",
    )
    with torch.no_grad():
        encodings = torch.cat([network.encode(batch) for batch in photos.split(_PHOTO_BATCH_SIZE)])

    def compute_plugin_loss(rows: Tensor) -> Tensor:
        shifts = functional.embedding(gold[rows], network.compute_shifts())
        return functional.cross_entropy(encodings[rows] + shifts, labels[rows])

    train_network(network.plugin, compute_plugin_loss, len(examples), params.plugin, "scene plugin")
    return network
