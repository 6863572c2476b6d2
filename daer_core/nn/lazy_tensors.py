"""Tensors whose rows stay in a file until they are read, so that memory does not grow with them."""

import json
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from daer_core.errors import DaerError
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device, to_device

_BATCH_BYTES = 2**24
# The safetensors format: the header's length, the header as JSON, and each tensor's bytes.
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "C64": torch.complex64,
    "F64": torch.float64,
    "U64": torch.uint64,
    "I64": torch.int64,
}


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Some rows of a tensor or a file. Selecting rows reads nothing.

    Attributes:
        read_rows: From indices of the source to those rows, on the current device.
        indices: The rows' indices in the source.
        template: A tensor with no rows, and the source's type and other dimensions.
    """

    read_rows: Callable[[Tensor], Tensor]
    indices: Tensor
    template: Tensor

    @classmethod
    def wrap(cls, values: "Tensor | LazyTensor") -> "LazyTensor":
        if isinstance(values, LazyTensor):
            return values
        lazy = cls(partial(fetch_rows, values), torch.arange(len(values)), values[:0])
        vars(lazy)["tensor"] = values
        return lazy

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def row_bytes(self) -> int:
        return self.template.shape[1:].numel() * self.template.itemsize

    @cached_property
    def tensor(self) -> Tensor:
        """All of the rows, which are read on first use."""
        return self.read_rows(self.indices)

    def take(self, rows: Tensor | slice) -> "LazyTensor":
        return replace(self, indices=self.indices[rows if isinstance(rows, slice) else rows.cpu()])

    def iterate_batches(self) -> Iterator[Tensor]:
        """Yield the rows in order, a bounded number of bytes at a time."""
        return map(self.read_rows, self.indices.split(self._batch_size))

    def gather(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return `tensor[rows, columns]` for two vectors, with few rows in memory at a time."""
        if "tensor" in vars(self):
            return fetch_rows(self.tensor, rows, columns)
        distinct, cases = rows.cpu().unique(return_inverse=True)
        result = self.template.new_empty(len(rows), *self.template.shape[2:])
        result, start = result.to(get_current_device()), 0
        for batch in self.take(distinct).iterate_batches():
            selected = ((cases >= start) & (cases < start + len(batch))).nonzero()[:, 0]
            result[selected] = fetch_rows(batch, cases[selected] - start, columns[selected])
            start += len(batch)
        return result

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_BYTES // max(1, self.row_bytes))


class LazyTensors(Mapping[str, Tensor]):
    """A mapping of tensors with the same rows, which reads each of its `entries` on first use."""

    def __init__(self, entries: Mapping[str, Tensor | LazyTensor]) -> None:
        self.entries = {name: LazyTensor.wrap(values) for name, values in entries.items()}

    @classmethod
    def wrap(cls, tensors: Mapping[str, Tensor]) -> "LazyTensors":
        return tensors if isinstance(tensors, LazyTensors) else cls(tensors)

    @classmethod
    def concatenate(cls, batches: Iterable[Tensors]) -> "LazyTensors":
        """Join the rows of `batches` in temporary files, as each batch arrives."""
        files: dict[str, _RowFile] = {}
        row_count = 0
        for batch in batches:
            for name, values in batch.items():
                if name not in files:
                    # `_RowFile` closes it.
                    file = tempfile.TemporaryFile()  # noqa: SIM115
                    files[name] = _RowFile(file, 0, values.shape[1:], values.dtype)
                if values.shape[1:] != files[name].template.shape[1:]:
                    raise DaerError(f"{name!r} has different shapes for different questions")
                files[name].append(values)
            row_count += len(values)
        return cls({name: file.select_rows(row_count) for name, file in files.items()})

    @classmethod
    def open(cls, path: Path) -> "LazyTensors":
        """Open the safetensors file at `path`. It stays readable if it is replaced."""
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            start = file.tell()
        entries = {}
        for name, entry in header.items():
            row_count, *shape = entry["shape"]
            offset, dtype = start + entry["data_offsets"][0], _DTYPES[entry["dtype"]]
            entries[name] = _RowFile(path.open("rb"), offset, shape, dtype).select_rows(row_count)
        return cls(entries)

    def save(self, path: Path) -> None:
        """Write a safetensors file. That library would need all rows in memory at once."""
        # The widest types come first, so that every tensor is aligned.
        entries = sorted(self.entries.items(), key=lambda e: (-e[1].template.itemsize, e[0]))
        dtype_names, header, end = {dtype: name for name, dtype in _DTYPES.items()}, {}, 0
        for name, values in entries:
            start, end = end, end + len(values) * values.row_bytes
            header[name] = {
                "dtype": dtype_names[values.template.dtype],
                "shape": [len(values), *values.template.shape[1:]],
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text = text.ljust(_LENGTH_BYTES * math.ceil(len(text) / _LENGTH_BYTES))
        with path.open("wb") as file:
            file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            for _, values in entries:
                file.writelines(map(_to_bytes, values.iterate_batches()))

    def take(self, rows: Tensor | slice) -> "LazyTensors":
        return LazyTensors({name: values.take(rows) for name, values in self.entries.items()})

    def select(self, *names: str) -> "LazyTensors":
        return LazyTensors({name: self.entries[name] for name in names})

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class _RowFile:
    """Rows of `shape` and `dtype`, from byte `offset` of `file`, which this object owns."""

    def __init__(
        self, file: IO[bytes], offset: int, shape: Iterable[int], dtype: torch.dtype
    ) -> None:
        self._file, self._offset = file, offset
        self.template = torch.empty(0, *shape, dtype=dtype)
        weakref.finalize(self, file.close)

    def append(self, rows: Tensor) -> None:
        self._file.write(_to_bytes(rows.to(self.template.dtype)))
        self._file.flush()

    def select_rows(self, count: int) -> LazyTensor:
        return LazyTensor(self._read_rows, torch.arange(count), self.template)

    def _read_rows(self, indices: Tensor) -> Tensor:
        rows = self.template.new_empty(len(indices), *self.template.shape[1:])
        if rows.numel():
            target = rows.view(len(rows), -1).view(torch.uint8).numpy()
            shape = (int(indices.max()) + 1, target.shape[1])
            # Mapped for each read, since a lasting map would keep every page read resident.
            source = np.memmap(self._file, np.uint8, "r", self._offset, shape)
            source.take(indices.numpy(), 0, target, "clip")
        return to_device(rows, get_current_device())


def _to_bytes(values: Tensor) -> memoryview:
    return values.cpu().contiguous().flatten().view(torch.uint8).numpy().data
