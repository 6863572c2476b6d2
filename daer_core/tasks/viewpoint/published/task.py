"""The viewpoint task with Click-Here CNN, trained here or loaded from a checkpoint."""

import sys
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from daer_core.evidence import Evidence, column
from daer_core.formats.score_tables import ERROR, SCORE
from daer_core.nn.checkpoints import convert_checkpoint, load_alexnet_weights, read_checkpoint
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.layers import merge_state_dicts
from daer_core.nn.training import train_network
from daer_core.task.method import Rejector, Seeds, Variant
from daer_core.task.model import TaskModel
from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.dataset import ANGLES
from daer_core.tasks.viewpoint.model import compute_uncertainties
from daer_core.tasks.viewpoint.params import ClickHereParams, ClickHereTaskParams
from daer_core.tasks.viewpoint.published.network import ClickBatch, ClickHere, load_click_here
from daer_core.tasks.viewpoint.published.rejector import ClickHereRejector, decode_click_here_crops
from daer_core.tasks.viewpoint.published.response import Responder
from daer_core.tasks.viewpoint.task import BaseViewpointTask

# The PyTorch port's soft labels: their half-width and decay, in degrees.
_LABEL_REACH, _LABEL_FADE = 7, 25
_FROM_ALEXNET = {f"trunk.{n}": f"features.{n}" for n in (0, 3, 6, 8)} | {
    "top.0": "features.10",
    "summary.0": "classifier.1",
    "summary.3": "classifier.4",
}

_LAYER_NAMES = {f"trunk.{n}": f"conv4.{n}" for n in (0, 4, 8, 10)} | {
    "top.0": "conv5.0",
    "summary.0": "infer.0",
    "summary.3": "infer.3",
    "of_map": "kp_map",
    "of_kind": "kp_class",
    "attention": "kp_fuse",
    "fusion": "fusion.0",
    "heads.0": "azim",
    "heads.1": "elev",
    "heads.2": "tilt",
}
_SWAPPED_LAYER_NAMES = _LAYER_NAMES | {"heads.1": "tilt", "heads.2": "elev"}
_HEAD_ORDER_SAMPLE_SIZE = 512


class ClickHereModel(TaskModel):
    """Click-Here CNN with these `weights`."""

    def __init__(self, weights: Tensors) -> None:
        self._responder = Responder(load_click_here(weights))

    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        """Predictions only: this model's baselines are read at the exact click."""
        return {"prediction": self._responder.predict_all_seeds(evidence)}


class ClickHereTask(BaseViewpointTask[ClickHereTaskParams]):
    """The paper's architecture: the task model and the rejectors train end to end."""

    def extract_crops(self, views: pd.DataFrame, root: Path) -> Tensors:
        return decode_click_here_crops(views, root)

    def train_model(self, examples: Evidence) -> Tensors:
        return train_click_here(self.task_params.model, examples)

    def load_checkpoint(self, path: Path, examples: Evidence) -> Tensors:
        return load_click_here_checkpoint(self.task_params.model, path, examples)

    def load_model(self, weights: Tensors) -> TaskModel:
        return ClickHereModel(weights)

    def create_rejector(
        self, variant: Variant, model_weights: Tensors, training_list: Evidence
    ) -> Rejector:
        return ClickHereRejector(self.task_params.rejector, variant, model_weights, training_list)

    def compute_exact_errors(self, weights: Tensors, study: Evidence, seeds: Seeds) -> pd.DataFrame:
        network, rows = load_click_here(weights), study.rows_of(seeds)
        poses = self.get_labels(study.questions)
        logits = ClickBatch.from_seeds(study, seeds).run_network(network.encode, network.respond)
        gold_logits = ClickBatch.from_gold(study).run_network(network.encode, network.respond)
        gold_loss = self.compute_loss(gold_logits.argmax(2), poses)
        errors = self.compute_loss(logits.argmax(2), poses[rows]) - gold_loss[rows]
        columns = {SCORE + name: v for name, v in compute_uncertainties(logits[:, 0]).items()}
        columns[ERROR] = errors.clamp(min=0)
        return pd.DataFrame({name: v.double().cpu().numpy() for name, v in columns.items()})


def train_click_here(params: ClickHereParams, examples: Evidence) -> Tensors:
    """Train Click-Here CNN as `params` says, on `examples` with gold clicks."""
    network = ClickHere(params.width, caffe=False)
    if params.pretrained:
        load_alexnet_weights(network, _FROM_ALEXNET)
    network.to(get_current_device())
    gold, poses = ClickBatch.from_gold(examples), column(examples.questions, ANGLES)

    def compute_batch_loss(rows: Tensor) -> Tensor:
        return compute_port_loss(network(*gold[rows]), poses[rows])

    train_network(network, compute_batch_loss, len(gold), params.training, "Click-Here CNN")
    return merge_state_dicts(model=network)


def compute_port_loss(logits: Tensor, poses: Tensor) -> Tensor:
    """The port's loss, whose labels fade over a few degrees and do not sum to 1."""
    offsets = torch.arange(-_LABEL_REACH, _LABEL_REACH + 1, device=logits.device)
    log_probabilities = logits.float().log_softmax(2).gather(2, (poses[..., None] + offsets) % 360)
    return -(log_probabilities * torch.exp(-offsets.abs() / _LABEL_FADE)).sum() / len(logits)


def load_click_here_checkpoint(params: ClickHereParams, path: Path, examples: Evidence) -> Tensors:
    """The PyTorch port reads `tilt` as elevation, so weights trained through it have the two
    heads swapped, while converted ones do not. Gold training keypoints tell which these are.
    """
    published = read_checkpoint(path)
    with torch.device("meta"):
        network = ClickHere(params.width, caffe=True)

    def convert_weights(names: dict[str, str]) -> Tensors:
        return {
            f"model.{k}": v for k, v in convert_checkpoint(published, names, network, path).items()
        }

    sample = examples.take(range(0, len(examples), 1 + len(examples) // _HEAD_ORDER_SAMPLE_SIZE))
    as_named = load_click_here(convert_weights(_LAYER_NAMES))
    predicted = (
        ClickBatch.from_gold(sample).run_network(as_named.encode, as_named.respond).argmax(2)
    )
    poses = column(sample.questions, ANGLES)
    named, swapped = (
        float(rotations.compute_geodesic(predicted[:, order], poses).mean())
        for order in ([0, 1, 2], [0, 2, 1])
    )
    print(
        f"{path.name}: the mean error is {named:.1f} degrees with its heads as named, and "
        f"{swapped:.1f} with elevation and tilt swapped; daer takes the lower",
        file=sys.stderr,
    )
    return convert_weights(_SWAPPED_LAYER_NAMES if swapped < named else _LAYER_NAMES)
