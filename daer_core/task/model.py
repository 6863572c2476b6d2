"""The models that a task supplies: the task model, and optionally seeding models."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from daer_core.errors import DaerError
from daer_core.evidence import Evidence
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.training import fork_rng
from daer_core.params import METHODS, NAME
from daer_core.progress import track

# The entries of a response that are not statistics for baselines.
RESPONSE_ENTRIES = ("seed", "prediction", "inputs")


class TaskModel(ABC):
    """The fixed model f(x, s). `EncoderDecoderModel` is the simplest way to write one."""

    def encode(self, photo: Image.Image) -> Tensors:
        """Return what does not depend on the seed, with the same shapes for every `photo`.

        It is computed once for each photo, and cached. By default nothing is.
        """
        return {}

    @abstractmethod
    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        """Run the model on every candidate seed of every question.

        Args:
            evidence: The questions and their features, without labels.
            candidates: `SeedSpace.candidates`.

        Returns:
            `prediction`, and statistics for baselines, each as [questions, candidates, ...].
        """

    def compute_predictions(self, evidence: Evidence, candidates: Tensor) -> Tensor:
        """Return the `prediction` of `respond` alone. Override it if the rest is costly."""
        return self.respond(evidence, candidates)["prediction"]


class EncoderDecoderModel(TaskModel):
    """A task model that encodes a photo once, and decodes one question's seeds at a time."""

    @abstractmethod
    def encode(self, photo: Image.Image) -> Tensors: ...

    @abstractmethod
    def predict(self, encoding: Tensors, seeds: Tensor, kind: int) -> Tensors:
        """Run the model on all `seeds` of one question.

        Args:
            encoding: What `encode` returned for the question's photo, on the current device.
            seeds: The seeds' values, as [seeds, dimensions].
            kind: What the question asks for, such as the index of its object.

        Returns:
            `prediction` as [seeds, ...]. Optionally `inputs` as [seeds, features], which the
            rejector and the gold prior read; by default they read the seed and the baselines.
            Any other entry is a baseline's score, as [seeds].
        """

    @torch.no_grad()
    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        seeds, response = candidates.to(get_current_device()), {}
        questions = evidence.questions[["question", "view", "kind"]].itertuples(False, None)
        for row, (question, view, kind) in enumerate(track(questions, "responses", len(evidence))):
            encoding = {
                name: fetch_rows(values, view).clone() for name, values in evidence.features.items()
            }
            with fork_rng("response", question):
                outputs = self._validate_outputs(self.predict(encoding, seeds.clone(), kind), seeds)
            for name, values in outputs.items():
                if name not in response:
                    response[name] = values.new_empty(len(evidence), *values.shape)
                response[name][row] = values
        return response

    def _validate_outputs(self, outputs: Tensors, seeds: Tensor) -> Tensors:
        source, count = f"{type(self).__name__}.predict", len(seeds)
        if not isinstance(outputs, Mapping) or "prediction" not in outputs:
            raise DaerError(f"{source} must return a dict with the key 'prediction'")
        baselines = validate_baselines(
            {name: values for name, values in outputs.items() if name not in RESPONSE_ENTRIES},
            count,
        )
        inputs = outputs.get("inputs", torch.column_stack([seeds.cpu(), *baselines.values()]))
        prediction = torch.as_tensor(outputs["prediction"]).cpu()
        # The prediction keeps its type: a mask of booleans is a quarter of the size.
        validate_tensor(prediction, (count, *prediction.shape[1:]), source)
        inputs = validate_tensor(inputs, (count, -1), f"'inputs' of {source}")
        return {"prediction": prediction, "inputs": inputs, **baselines}


class Seeder(ABC):
    """Models that predict a seed from the photo alone, for a study without a crowd."""

    @abstractmethod
    def fit(self, examples: Evidence) -> Tensors:
        """Train on `examples` outside the study, and return the weights."""

    @abstractmethod
    def predict(self, weights: Tensors, evidence: Evidence) -> pd.DataFrame:
        """Return a row for each model and question, as `StudySeeds.seeds` has them.

        A column `score_<name>` holds the scores of a baseline that reads the seeding model.
        """


def validate_tensor(values: Any, shape: tuple[int, ...], source: str) -> Tensor:
    """Return a user's `values` as finite float32 on the CPU.

    Args:
        values: Anything that converts to a tensor.
        shape: The expected shape; -1 allows any length.
        source: What returned the values, for the error message.
    """
    tensor = torch.as_tensor(values).float().cpu()
    if tensor.ndim != len(shape) or any(
        expected not in (actual, -1) for actual, expected in zip(tensor.shape, shape, strict=True)
    ):
        raise DaerError(f"{source} gave the shape {tuple(tensor.shape)}, not {shape}")
    if not tensor.isfinite().all():
        raise DaerError(f"{source} gave a value that is not a finite number")
    return tensor


def validate_baselines(scores: Mapping[str, Any], seed_count: int) -> Tensors:
    """Check that each of a user's baselines has a free name and `seed_count` finite `scores`."""
    for name in scores:
        if name in (*RESPONSE_ENTRIES, *METHODS) or not re.fullmatch(NAME, name):
            raise DaerError(f"the baseline {name!r} needs a lower-case name that daer does not use")
    return {
        name: validate_tensor(values, (seed_count,), f"the baseline {name}")
        for name, values in scores.items()
    }
