"""The authors' seeding models and rejectors: ResNet-18 on the photo alone.

A rejector's outputs 0 to 6 say whether each seed adds error, given that it is incorrect; outputs
7 to 13 say which seed is gold. The score of s is 100 x sigmoid[s] x (1 - softmax[s]).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from daer_core.data.dataset import VALIDATION
from daer_core.evaluation.metrics import amae
from daer_core.evidence import Evidence, Lesson, column
from daer_core.nn.backbones import create_timm_model
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.layers import load_module, merge_state_dicts
from daer_core.nn.training import compute_in_batches, train_network
from daer_core.task.method import Rejector, Seeds, Variant, select_validation_photos
from daer_core.task.model import Seeder
from daer_core.tasks.scene.coarse import SEED_COUNT
from daer_core.tasks.scene.ensembles import build_seed_table
from daer_core.tasks.scene.params import MAX_LOSS, PublishedRejectorParams, ResNetSeederParams
from daer_core.tasks.scene.published.network import CropLoader


def build_resnet(name: str, pretrained: bool) -> nn.Module:
    """It keeps its 1,000 outputs, of which the first few are used."""
    return create_timm_model(name, pretrained).to(get_current_device())


def run_resnet(network: Callable[[Tensor], Tensor], evidence: Evidence, count: int) -> Tensor:
    """Return the first `count` outputs of `network` for each question of `evidence`."""
    photos = CropLoader(evidence)
    return compute_in_batches(
        lambda rows: network(photos.load_centred(rows))[:, :count].clone(), len(evidence)
    )


def select_published_validation(questions: pd.DataFrame) -> NDArray[np.bool_]:
    """The authors' validation photos, if the data set has them."""
    listed = (questions["split"] == VALIDATION).to_numpy(bool)
    return listed if listed.any() else select_validation_photos(questions)


def compute_rejector_loss(
    variant: Variant, outputs: Tensor, seeds: Tensor, gold: Tensor, is_harmful: Tensor
) -> Tensor:
    """The loss of `variant` for one of the `seeds` a photo, given `gold` and `is_harmful`."""
    correctness = functional.cross_entropy(outputs[:, SEED_COUNT : 2 * SEED_COUNT], gold)
    read = torch.zeros_like(seeds) if variant == "no_seed" else seeds
    regression = functional.binary_cross_entropy_with_logits(
        outputs.gather(1, read[:, None])[:, 0], is_harmful, reduction="none"
    )
    if variant == "daer":
        return correctness + (regression * (seeds != gold)).mean()
    return correctness if variant == "correctness" else regression.mean()


def compute_rejector_scores(variant: Variant, outputs: Tensor) -> Tensor:
    """[photos, seeds]"""
    harmful = MAX_LOSS * outputs[:, :SEED_COUNT].double().sigmoid()
    incorrect = 1 - outputs[:, SEED_COUNT : 2 * SEED_COUNT].double().softmax(1)
    if variant == "no_seed":
        return harmful[:, :1].expand(-1, SEED_COUNT)
    return {"daer": harmful * incorrect, "correctness": incorrect, "regression": harmful}[variant]


class ResNetRejector(Rejector):
    """One `variant` of the rejector, trained as `params` says."""

    def __init__(self, params: PublishedRejectorParams, variant: Variant) -> None:
        self._params, self._variant = params, variant

    def select_validation(self, questions: pd.DataFrame) -> NDArray[np.bool_]:
        return select_published_validation(questions)

    def fit(self, training: Lesson, validation: Lesson) -> None:
        params = self._params
        photos, gold = CropLoader(training.evidence), column(training.questions, "gold")
        is_harmful, errors = (
            training.compute_additional_errors() / MAX_LOSS,
            validation.compute_additional_errors(),
        )
        self._network = build_resnet(params.network, params.pretrained)

        def compute_batch_loss(rows: Tensor) -> Tensor:
            outputs, seeds = (
                self._network(photos.load_centred(rows)),
                torch.randint_like(rows, SEED_COUNT),
            )
            return compute_rejector_loss(
                self._variant, outputs.float(), seeds, gold[rows], is_harmful[rows, seeds]
            )

        def compute_validation_amae() -> float:
            return amae(
                errors.flatten().cpu(), self._score_all_seeds(validation.evidence).flatten().cpu()
            )

        config = params.training if self._variant == "daer" else params.ablations
        validate_epoch = compute_validation_amae if errors.any() else None
        self.training_result = train_network(
            self._network, compute_batch_loss, len(gold), config, self._variant, validate_epoch
        )

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return self._score_all_seeds(evidence)[evidence.rows_of(seeds), column(seeds, "seed")]

    def get_weights(self) -> Tensors:
        return merge_state_dicts(**{self._variant: self._network})

    def _score_all_seeds(self, evidence: Evidence) -> Tensor:
        return compute_rejector_scores(
            self._variant, run_resnet(self._network, evidence, 2 * SEED_COUNT)
        )


@dataclass(frozen=True)
class ResNetSeeder(Seeder):
    """Classifiers of the coarse class, each kept at its most accurate epoch."""

    params: ResNetSeederParams

    def fit(self, examples: Evidence) -> Tensors:
        is_held_out = select_published_validation(examples.questions)
        training, validation = examples.take(~is_held_out), examples.take(is_held_out)
        members = [self._train_member(training, validation) for _ in range(self.params.count)]
        return merge_state_dicts(**{f"member_{n}": member for n, member in enumerate(members)})

    def predict(self, weights: Tensors, evidence: Evidence) -> pd.DataFrame:
        members = (
            load_module(build_resnet(self.params.network, pretrained=False), weights, f"member_{n}")
            for n in range(self.params.count)
        )
        logits = [run_resnet(member, evidence, SEED_COUNT) for member in members]
        return build_seed_table(torch.stack(logits), evidence)

    def _train_member(self, training: Evidence, validation: Evidence) -> nn.Module:
        photos, gold = CropLoader(training), column(training.questions, "gold")
        network = build_resnet(self.params.network, self.params.pretrained)

        def compute_batch_loss(rows: Tensor) -> Tensor:
            logits = network(photos.load_centred(rows))[:, :SEED_COUNT]
            return functional.cross_entropy(logits, gold[rows])

        def count_errors() -> float:
            predicted = run_resnet(network, validation, SEED_COUNT).argmax(1)
            return float((predicted != column(validation.questions, "gold")).sum())

        validate = count_errors if len(validation) else None
        config = self.params.training
        train_network(network, compute_batch_loss, len(training), config, "seeding model", validate)
        return network
