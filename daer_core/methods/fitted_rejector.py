"""A rejector on plain arrays, with no workspace: fitting, scoring, saving and loading."""

import secrets
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from pydantic import BaseModel

from daer_core.errors import DaerError
from daer_core.evaluation.metrics import Floats, validate_arrays
from daer_core.methods.rejector import NetworkFactory, RejectorNetwork, Samples
from daer_core.nn.training import fork_rng
from daer_core.params import RejectorParams, TrainingConfig
from daer_core.task.method import Variant, select_validation_photos

_FORMAT_KEY, _FORMAT_VERSION = "daer_rejector_format", 1
_DEFAULT_PARAMS = RejectorParams(
    width=64,
    dropout=0.1,
    bins=20,
    seeds_per_question=1,
    training=TrainingConfig(epochs=40, batch_size=128, learning_rate=0.005),
)


class _SavedSettings(BaseModel):
    input_count: int
    variant: Variant
    params: RejectorParams


class FittedRejector:
    """What `fit_rejector` returns. Call it with a row of inputs for each seed, to get scores."""

    def __init__(self, network: RejectorNetwork) -> None:
        self._network = network.eval()
        self._input_count = len(network.scale.mean)

    def __call__(self, inputs: ArrayLike) -> Floats:
        rows = _to_input_matrix(inputs)
        if rows.shape[1] != self._input_count:
            raise DaerError(
                f"the inputs have {rows.shape[1]} columns, and the rejector was fitted "
                f"to {self._input_count}"
            )
        return self._network.score(rows).double().numpy()

    def save(self, path: str | Path) -> None:
        """Write the weights and settings to the safetensors file `path`, in one step."""
        network = self._network
        settings = _SavedSettings(
            input_count=self._input_count, variant=network.variant, params=network.params
        )
        metadata = {
            _FORMAT_KEY: str(_FORMAT_VERSION),
            "settings": settings.model_dump_json(),
            "layers": "custom" if network.has_custom_layers else "mlp",
        }
        # Copies, since safetensors refuses tied or non-contiguous weights.
        weights = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in network.state_dict().items()
        }
        temporary = Path(f"{path}.{secrets.token_hex(4)}.partial")
        try:
            temporary.write_bytes(safetensors.torch.save(weights, metadata))
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | Path, *, network: NetworkFactory | None = None) -> Self:
        """Read the file `path` of `save`. It holds no code, so give `fit_rejector`'s `network`."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            if (version := int(metadata[_FORMAT_KEY])) > _FORMAT_VERSION:
                raise DaerError(
                    f"{path} has format {version}, and this daer reads {_FORMAT_VERSION}; "
                    "upgrade daer"
                )
            settings = _SavedSettings.model_validate_json(metadata["settings"])
            has_custom_layers = metadata["layers"] == "custom"
            weights = safetensors.torch.load_file(path)
        except (safetensors.SafetensorError, KeyError, ValueError):
            raise DaerError(f"{path}: not a complete file from `FittedRejector.save`") from None
        if has_custom_layers and network is None:
            raise DaerError(f"{path} was fitted with a `network` of yours; pass it to `load` too")
        # Initializing the layers must not advance the caller's random stream.
        with fork_rng(0):
            rejector = RejectorNetwork(
                settings.input_count, settings.params, settings.variant, network
            )
        try:
            rejector.load_state_dict(weights)
        except RuntimeError as error:
            raise DaerError(f"{path} was fitted with another `network`: {error}") from None
        return cls(rejector)


def fit_rejector(
    inputs: ArrayLike,
    errors: ArrayLike,
    incorrect: ArrayLike | None = None,
    *,
    photos: ArrayLike | None = None,
    variant: Variant = "daer",
    network: NetworkFactory | None = None,
    params: RejectorParams = _DEFAULT_PARAMS,
    seed: int = 0,
) -> FittedRejector:
    """Fit a rejector to a row of numbers for each seed. The result scores rows, and can be saved.

    Args:
        inputs: A row of finite numbers for each seed.
        errors: Each seed's additional error.
        incorrect: Marks the incorrect seeds; by default, those that add error.
        photos: Each seed's photo. A fifth of them, or else of the rows, picks the epoch to keep.
        variant: DAER or an ablation. For `no_seed`, pass `inputs` that do not depend on the seed.
        network: A factory of layers, in place of a multilayer perceptron.
        params: The size, bins and training.
        seed: The random seed.

    >>> slips = np.random.default_rng(0).random((500, 1))
    >>> score = fit_rejector(slips, errors=30.0 * (slips[:, 0] > 0.8))
    >>> careful, careless = score([[0.1], [0.95]])
    >>> bool(careful < careless)
    True
    """
    rows = _to_input_matrix(inputs)
    error_values = torch.tensor(validate_arrays(errors, np.zeros(len(rows)))[0]).float()
    is_incorrect = (
        error_values > 0 if incorrect is None else torch.tensor(np.asarray(incorrect, bool))
    )
    groups = np.arange(len(rows)) if photos is None else np.asarray(photos)
    if is_incorrect.shape != error_values.shape or groups.shape != error_values.shape:
        raise DaerError("`incorrect` and `photos` need one value for each row")
    held_out = torch.from_numpy(select_validation_photos(pd.DataFrame({"photo": groups})))

    def get_samples(indices: torch.Tensor) -> Samples:
        return Samples(
            rows[indices], is_incorrect[indices], error_values[indices], error_values[indices]
        )

    with fork_rng(seed):
        rejector = RejectorNetwork(rows.shape[1], params, variant, network)
        training = get_samples(~held_out)
        rejector.fit(lambda epoch: training, get_samples(held_out), variant)
    return FittedRejector(rejector)


def _to_input_matrix(inputs: ArrayLike) -> torch.Tensor:
    rows = torch.from_numpy(np.array(inputs, np.float32))
    if rows.ndim != 2 or not rows.isfinite().all():
        raise DaerError("the inputs must be a table of finite numbers, with a row for each seed")
    return rows
