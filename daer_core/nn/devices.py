"""Device selection, tensor transfer, and batches in parallel on a CPU's cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from daer_core.errors import DaerError

Tensors = dict[str, Tensor]
CPU = torch.device("cpu")
# The rest of a GPU's memory is left for models and their activations.
_RESIDENT_SHARE = 0.5
_PINNED_BYTES = 2**26

_current = ContextVar("device", default=CPU)

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def choose_device(name: str) -> torch.device:
    """Return the device `name`; `auto` is a GPU if there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DaerError(f"device is {name}, but PyTorch finds no such GPU; set device to auto")
    return device


def get_current_device() -> torch.device:
    """The device for new models: the CPU, unless a `DeviceCache` is active."""
    return _current.get()


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU through pinned memory, a piece at a time so that little is pinned."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    piece = _PINNED_BYTES // tensor.element_size()
    for source, target in zip(
        tensor.flatten().split(piece), moved.view(-1).split(piece), strict=True
    ):
        target.copy_(source.pin_memory(), non_blocking=True)
    return moved


def fetch_rows(tensor: Tensor, *index: Tensor | slice | int) -> Tensor:
    """Part of a tensor on the current device, whether the tensor is resident or streamed."""
    local = tuple(
        component.to(tensor.device) if isinstance(component, Tensor) else component
        for component in index
    )
    first, *others = local
    # For wide rows, this is several times faster than indexing.
    if not others and isinstance(first, Tensor) and first.ndim == 1 and first.dtype == torch.int64:
        return to_device(tensor.index_select(0, first), get_current_device())
    return to_device(tensor[local], get_current_device())


class DeviceCache:
    """Keeps inputs on a GPU between steps. What does not fit is streamed by `fetch_rows`."""

    def __init__(self, device: torch.device, capacity: int | None = None) -> None:
        self.device = device
        if capacity is None and device.type == "cuda":
            capacity = int(torch.cuda.mem_get_info(device)[0] * _RESIDENT_SHARE)
        self._capacity = capacity or 0
        self._held: dict[str, Tensors] = {}
        self._needed: set[str] = set()

    def get_or_transfer(self, name: str, tensors: Tensors) -> Tensors:
        self._needed.add(name)
        if name not in self._held:
            needed_entries = [
                cached for other, cached in self._held.items() if other in self._needed
            ]
            if _count_bytes(tensors, *needed_entries) > self._capacity:
                return tensors
            for other in [other for other in self._held if other not in self._needed]:
                if _count_bytes(tensors, *self._held.values()) > self._capacity:
                    del self._held[other]
            self._held[name] = {k: to_device(v, self.device) for k, v in tensors.items()}
        return self._held[name]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """One step. If it fails, the device is freed for whatever runs next."""
        token = _current.set(self.device)
        try:
            with _use_deterministic_algorithms() if self.device.type == "cuda" else nullcontext():
                yield
        except BaseException:
            self._held.clear()
            torch.cuda.empty_cache()
            raise
        finally:
            self._needed.clear()
            _current.reset(token)


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """By default a GPU adds up in any order, and rounds a float32 convolution's inputs to 11 bits.
    Two runs would then give different tables, and near ties would pass for additional errors.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.get_deterministic_debug_mode()
    # A user's own layer may have no repeatable form, which should not stop the run.
    torch.set_deterministic_debug_mode(before or "warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _count_bytes(*groups: Tensors) -> int:
    return sum(tensor.nbytes for group in groups for tensor in group.values())


def map_batches(
    function: Callable[[Batch], Result], batches: Iterable[Batch], device: torch.device
) -> Iterator[Result]:
    """Results in order. A core takes a whole batch: cores that share one wait at every layer."""
    core_count = torch.get_num_threads()
    if device.type != "cpu" or core_count == 1:
        yield from map(function, batches)
        return
    pending: deque[Future[Result]] = deque()
    try:
        with ThreadPoolExecutor(
            core_count, initializer=torch.set_num_threads, initargs=(1,)
        ) as pool:
            for batch in batches:
                pending.append(pool.submit(function, batch))
                if len(pending) > 2 * core_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        # The workers also set the count that threads started later inherit.
        torch.set_num_threads(core_count)
