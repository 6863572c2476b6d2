"""Training that goes on from its last saved epoch after an interruption, to the same result."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from daer_core.nn.devices import Tensors
from daer_core.nn.layers import strip_prefix
from daer_core.nn.optimizers import Adam

# An epoch is saved once this much work is at stake, and if saving costs at most a tenth of it.
_MIN_SECONDS_BETWEEN_SAVES = 5.0
_WORK_PER_SAVE = 10

_paths: ContextVar[Iterator[Path] | None] = ContextVar("checkpoints", default=None)


@dataclass(frozen=True)
class TrainingResult:
    """The epoch whose weights were kept, with its training loss and validation result."""

    kept_epoch: int
    loss: float
    validation: float | None


@dataclass
class TrainingProgress:
    """The number of finished epochs, and the best one so far."""

    epochs: int = 0
    best: TrainingResult | None = None
    best_state: Tensors = field(default_factory=dict)


@contextmanager
def enable_resumption(directory: Path) -> Iterator[None]:
    """Each training inside gets a file of its own, by the order in which they start."""
    token = _paths.set(directory / f"{number}.safetensors" for number in count())
    try:
        yield
    finally:
        _paths.reset(token)


class Checkpoint:
    """The file at `path` with the state of one training of `model` by `optimizer`."""

    def __init__(self, path: Path, model: nn.Module, optimizer: Adam) -> None:
        self._path, self._model, self._optimizer = path, model, optimizer
        self._device = next(model.parameters()).device
        self._saved_at, self._cost = time.monotonic(), 0.0

    def restore(self) -> TrainingProgress:
        try:
            with safe_open(self._path, "pt") as file:
                epochs, best = json.loads(file.metadata()["progress"])
            saved = load_file(self._path)
        except (OSError, SafetensorError):
            return TrainingProgress()
        self._model.load_state_dict(strip_prefix(saved, "model"))
        moments = self._optimizer.get_state()
        for name, values in strip_prefix(saved, "optimizer").items():
            moments[name].copy_(values)
        torch.set_rng_state(saved["random.cpu"].clone())
        if self._device.type == "cuda" and "random.cuda" in saved:
            torch.cuda.set_rng_state(saved["random.cuda"].clone(), self._device)
        return TrainingProgress(epochs, TrainingResult(*best), strip_prefix(saved, "best"))

    def save_if_due(self, progress: TrainingProgress, is_last: bool) -> None:
        started = time.monotonic()
        is_due = started - self._saved_at >= max(
            _MIN_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * self._cost
        )
        if not (is_due or (is_last and self._path.exists())):
            return
        groups = {"optimizer": {} if is_last else self._optimizer.get_state()}
        groups |= {"model": self._model.state_dict(), "best": progress.best_state}
        groups["random"] = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            groups["random"]["cuda"] = torch.cuda.get_rng_state(self._device)
        tensors = {
            f"{prefix}.{name}": value.cpu().contiguous()
            for prefix, group in groups.items()
            for name, value in group.items()
        }
        assert progress.best is not None
        written = json.dumps([progress.epochs, astuple(progress.best)])
        staging_path = self._path.with_suffix(".partial")
        # A checkpoint that cannot be written costs only time, and only after an interruption.
        with suppress(OSError, SafetensorError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, staging_path, {"progress": written})
            staging_path.replace(self._path)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started


def create_checkpoint(model: nn.Module, optimizer: Adam) -> Checkpoint | None:
    """Return the next checkpoint inside `enable_resumption`, or else None."""
    paths = _paths.get()
    return Checkpoint(next(paths), model, optimizer) if paths else None
