"""The scene task with the published Plugin Network and ResNet-18 seeders and rejectors."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from daer_core.evidence import Evidence, column
from daer_core.nn.checkpoints import load_alexnet_weights
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.layers import compute_confidence_scores, merge_state_dicts
from daer_core.nn.training import compute_in_batches, train_network
from daer_core.task.method import Rejector, Variant
from daer_core.task.model import Seeder, TaskModel
from daer_core.tasks.scene.params import PluginParams, PluginTaskParams
from daer_core.tasks.scene.published.network import (
    LAYERS,
    CropLoader,
    PluginNetwork,
    decode_scene_crops,
    load_plugin_checkpoint,
    load_plugin_network,
)
from daer_core.tasks.scene.published.resnet import ResNetRejector, ResNetSeeder
from daer_core.tasks.scene.task import BaseSceneTask

_ALEXNET_LAYERS = [*(f"features.{n}" for n in (0, 3, 6, 8, 10)), "classifier.1", "classifier.4"]
_FROM_ALEXNET = {f"layers.{a}": b for a, b in zip(LAYERS, _ALEXNET_LAYERS, strict=False)}


class PluginModel(TaskModel):
    """The Plugin Network with these `weights`."""

    def __init__(self, weights: Tensors) -> None:
        self._network = load_plugin_network(weights)

    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        network, photos = self._network, CropLoader(evidence)

        def summarize_logits(rows: Tensor) -> Tensor:
            logits = network.respond(network.encode(photos.load_centred(rows)))
            scores = compute_confidence_scores(logits)[1]
            return torch.stack([logits.argmax(2), *scores.values()], dim=2)

        summaries = compute_in_batches(summarize_logits, len(evidence))
        prediction, softmax, entropy = summaries.cpu().unbind(2)
        return {"prediction": prediction[..., None].short(), "softmax": softmax, "entropy": entropy}


class PluginTask(BaseSceneTask[PluginTaskParams]):
    """The paper's architecture: the task model, seeders and rejectors train end to end."""

    def extract_crops(self, views: pd.DataFrame, root: Path) -> Tensors:
        return decode_scene_crops(views, root)

    def train_model(self, examples: Evidence) -> Tensors:
        return train_plugin_network(self.task_params.model, examples)

    def load_checkpoint(self, path: Path, examples: Evidence) -> Tensors:
        return load_plugin_checkpoint(self.task_params.model, path, examples)

    def load_model(self, weights: Tensors) -> TaskModel:
        return PluginModel(weights)

    def create_seeder(self) -> Seeder:
        return ResNetSeeder(self.task_params.study)

    def create_rejector(
        self, variant: Variant, model_weights: Tensors, training_list: Evidence
    ) -> Rejector:
        return ResNetRejector(self.task_params.rejector, variant)


def train_plugin_network(params: PluginParams, examples: Evidence) -> Tensors:
    """First AlexNet learns the classes; then it is frozen, and the plugins learn."""
    network = PluginNetwork(params.width, len(examples.metadata["classes"]), params.plugins)
    if params.pretrained:
        load_alexnet_weights(network, _FROM_ALEXNET)
    network.to(get_current_device())
    photos = CropLoader(examples)
    labels, gold = column(examples.questions, "label"), column(examples.questions, "gold")

    def compute_base_loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(network(photos.load_augmented(rows), None), labels[rows])

    def compute_plugin_loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(
            network(photos.load_augmented(rows), gold[rows]), labels[rows]
        )

    train_network(network.layers, compute_base_loss, len(examples), params.classifier, "AlexNet")
    network.layers.requires_grad_(False)
    train_network(network.plugins, compute_plugin_loss, len(examples), params.plugin, "plugins")
    return merge_state_dicts(model=network)
