"""Ids that follow from content, so that they agree between machines and over time."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from daer_core.params import FOLDS

if TYPE_CHECKING:
    import pandas as pd


def hash_id(prefix: str, *parts: object) -> str:
    """Hash the parts. The prefix keeps spreadsheets from reading an id as a number."""
    return prefix + hashlib.sha256("\x1f".join(map(str, parts)).encode()).hexdigest()[:16]


def hash_ids(prefix: str, *columns: "pd.Series[Any]") -> list[str]:
    """Return `hash_id` of each row of `columns`."""
    return [hash_id(prefix, *parts) for parts in zip(*(c.tolist() for c in columns), strict=True)]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_content_id(digest: str) -> str:
    """Return the id of a photo with this SHA-256, which is its `photo_id` outside the data set."""
    return hash_id("p", digest)


def hash_to_int(*parts: object) -> int:
    """A well-mixed 32-bit number, for random seeds and splits."""
    return int(hash_id("", *parts)[:8], 16)


def hash_to_groups(photos: Iterable[str], count: int, purpose: str) -> NDArray[np.int64]:
    """Deal photos into groups. Splits with different purposes are independent."""
    return np.array([hash_to_int(purpose, photo) % count for photo in photos], dtype=np.int64)


def assign_folds(photos: Iterable[str]) -> NDArray[np.int64]:
    """A photo's fold depends on its id alone, so new seeds never move it."""
    return hash_to_groups(photos, FOLDS, "fold")
