"""The one training loop, for every model and preset."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from daer_core.data.hashing import hash_to_int
from daer_core.errors import DaerError
from daer_core.nn.devices import get_current_device, get_fast_dtype
from daer_core.nn.optimizers import Adam
from daer_core.nn.resumption import TrainingProgress, TrainingResult, create_checkpoint
from daer_core.params import TrainingConfig
from daer_core.progress import track

_WARM_UP_SHARE = 0.05
_EPOCHS_PER_STEP = 5


@contextmanager
def fork_rng(*parts: object) -> Iterator[None]:
    """Draw from a stream that depends on the parts alone, and leave the caller's as it was."""
    with torch.random.fork_rng():
        torch.manual_seed(hash_to_int(*parts))
        yield


def train_network(
    model: nn.Module,
    compute_batch_loss: Callable[[Tensor], Tensor],
    example_count: int,
    config: TrainingConfig,
    name: str,
    validate: Callable[[], float] | None = None,
    prepare_epoch: Callable[[int], None] = lambda epoch: None,
) -> TrainingResult:
    """Train `model` on shuffled batches of `range(example_count)`.

    Args:
        model: The module whose parameters are optimized.
        compute_batch_loss: From a batch's indices to its loss.
        example_count: The number of examples.
        config: The optimizer, schedule and number of epochs.
        name: The model's name in progress bars and errors.
        validate: Called after each epoch. The model ends with the weights where it was lowest.
        prepare_epoch: Called before each epoch, with its index.
    """
    if not example_count:
        raise DaerError(f"{name}: there is nothing to train on")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    device = weights[0].device
    optimizer = Adam(weights, config)
    model.zero_grad()
    is_mixed = config.mixed_precision and get_fast_dtype(device) == torch.bfloat16
    batches = math.ceil(example_count / config.batch_size)
    checkpoint = create_checkpoint(model, optimizer)
    state = checkpoint.restore() if checkpoint else TrainingProgress()

    for epoch in track(range(state.epochs, config.epochs), name):
        prepare_epoch(epoch)
        model.train()
        total = torch.zeros((), device=device)
        for step, rows in enumerate(torch.randperm(example_count).to(device).tensor_split(batches)):
            progress = (epoch + (step + 0.5) / batches) / config.epochs
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
                loss = compute_batch_loss(rows)
            loss.backward()
            optimizer.step(_get_learning_rate(config, progress))
            total += loss.detach()

        model.eval()
        mean_loss = float(total) / batches
        if not (math.isfinite(mean_loss) and all(w.sum().isfinite() for w in weights)):
            raise DaerError(
                f"{name}: training diverged in epoch {epoch + 1}; lower its learning_rate"
            )
        with torch.no_grad():
            result = validate() if validate else None
        state.epochs, best = epoch + 1, state.best
        if best is None or result is None or best.validation is None or result < best.validation:
            state.best = TrainingResult(epoch + 1, mean_loss, result)
            if validate:
                state.best_state = {key: value.clone() for key, value in model.state_dict().items()}
        elif config.patience and epoch + 1 - best.kept_epoch >= config.patience:
            state.epochs = config.epochs
        if checkpoint:
            checkpoint.save_if_due(state, is_last=state.epochs == config.epochs)
        if state.epochs == config.epochs:
            break

    model.eval()
    if state.best_state:
        model.load_state_dict(state.best_state)
    assert state.best is not None
    return state.best


@torch.no_grad()
def compute_in_batches(compute: Callable[[Tensor], Tensor], count: int, size: int = 64) -> Tensor:
    """`compute(rows)` for all of `range(count)`, where a large network cannot take all at once."""
    parts = torch.arange(count, device=get_current_device()).split(size)
    return torch.cat([compute(rows) for rows in track(parts, "run the network")])


def _get_learning_rate(config: TrainingConfig, progress: float) -> float:
    if config.schedule == "constant":
        return config.learning_rate
    if config.schedule == "step":
        return config.learning_rate * math.pow(0.1, progress * config.epochs // _EPOCHS_PER_STEP)
    warm_up = min(1, progress / _WARM_UP_SHARE)
    return config.learning_rate * warm_up * (1 + math.cos(math.pi * progress)) / 2
