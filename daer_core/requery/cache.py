"""Tensors that were costly to make, kept by key within a bound. Losing one costs only time."""

import hashlib
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor

from daer_core.nn.devices import Tensors
from daer_core.nn.lazy_tensors import LazyTensors

# For each directory. About 8,000 vehicles' features at the `cpu` preset.
MAX_CACHE_BYTES = 2 * 2**30
# Eviction lists the directory, so many small entries would slow every write.
MAX_ENTRY_COUNT = 10_000
_CHECKSUM_BYTES = 32
_BATCH_SIZE = 256


class RowCache(Protocol):
    """Beyond its bound, a cache drops the least recently used entries."""

    def read_entry(self, key: str) -> Tensors | None: ...

    def write_entries(self, entries: Mapping[str, Tensors]) -> None: ...


@dataclass(frozen=True)
class MemoryCache:
    """Up to `max_bytes` of entries, shared with the caches that `select` returns."""

    max_bytes: int
    prefix: str = ""
    _entries: OrderedDict[str, Tensors] = field(default_factory=OrderedDict)

    def select(self, prefix: str) -> "MemoryCache":
        """Return a cache whose keys do not collide with those of another `prefix`."""
        return replace(self, prefix=prefix)

    def read_entry(self, key: str) -> Tensors | None:
        if (entry := self._entries.get(self.prefix + key)) is not None:
            self._entries.move_to_end(self.prefix + key)
        return entry

    def write_entries(self, entries: Mapping[str, Tensors]) -> None:
        for key, entry in entries.items():
            # A view would keep its whole batch alive.
            self._entries[self.prefix + key] = {name: row.clone() for name, row in entry.items()}
        total_bytes = sum(row.nbytes for entry in self._entries.values() for row in entry.values())
        while total_bytes > self.max_bytes:
            total_bytes -= sum(row.nbytes for row in self._entries.popitem(last=False)[1].values())


@dataclass(frozen=True)
class DirectoryCache:
    """A checksummed file for each entry, up to `MAX_CACHE_BYTES` and `MAX_ENTRY_COUNT`."""

    directory: Path

    def read_entry(self, key: str) -> Tensors | None:
        with suppress(OSError):
            content = (self.directory / key).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                _mark_used(self.directory / key)
                return load(payload)
        return None

    def write_entries(self, entries: Mapping[str, Tensors]) -> None:
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            for key, entry in entries.items():
                payload = save(entry)
                (self.directory / key).write_bytes(hashlib.sha256(payload).digest() + payload)
                _mark_used(self.directory / key)
        _evict_entries(self.directory)


def get_or_compute_rows(
    stored: Mapping[str, Tensor],
    stored_rows: Sequence[int],
    keys: Sequence[str],
    cache: RowCache,
    compute: Callable[[list[int]], Tensors],
) -> Tensors:
    """A row for each key: from `stored` at its index, else from `cache`, else from `compute`.

    An index that `stored` does not have, such as -1, means that the row is not there.
    """
    entries, rows = LazyTensors.wrap(stored).entries, {}
    index = torch.tensor(stored_rows, dtype=torch.int64)
    present = (index >= 0) & (index < len(next(iter(entries.values()))))
    for name, values in entries.items():
        rows[name] = values.template.cpu().new_empty(len(keys), *values.template.shape[1:])
        rows[name][present] = values.take(index[present]).tensor.cpu()

    missing = []
    for row in (~present).nonzero()[:, 0].tolist():
        if cached := cache.read_entry(keys[row]):
            for name in rows:
                rows[name][row] = cached[name]
        else:
            missing.append(row)
    for start in range(0, len(missing), _BATCH_SIZE):
        batch = missing[start : start + _BATCH_SIZE]
        computed = compute(batch)
        for name in rows:
            rows[name][batch] = computed[name].cpu()
        cache.write_entries({keys[row]: {n: rows[n][row] for n in rows} for row in batch})
    return rows


def _mark_used(path: Path) -> None:
    # The file system's own clock is too coarse to order the entries of one batch.
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _evict_entries(directory: Path) -> None:
    entries = []
    # Another process may evict at the same time.
    with suppress(OSError), os.scandir(directory) as files:
        for file in files:
            with suppress(OSError):
                entries.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    total_bytes = 0
    for index, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES or index >= MAX_ENTRY_COUNT:
            with suppress(OSError):
                Path(path).unlink()
