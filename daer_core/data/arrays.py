"""Arrays as table cells: compressed bytes for labels, and run-length text for masks."""

import io
import zlib
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from daer_core.errors import DaerError

LABEL = "label"


def pack_labels(questions: pd.DataFrame) -> pd.DataFrame:
    """Compress the arrays in the column `label`, so that each is stored in its question's row."""
    if LABEL not in questions or not isinstance(questions[LABEL].iloc[0], np.ndarray):
        return questions
    return questions.assign(**{LABEL: questions[LABEL].map(_pack_array)})


def has_array_labels(questions: pd.DataFrame) -> bool:
    """Whether `questions` has labels that `pack_labels` compressed."""
    return LABEL in questions and len(questions) > 0 and isinstance(questions[LABEL].iloc[0], bytes)


def unpack_labels(questions: pd.DataFrame) -> NDArray[Any]:
    """Stack the labels that `pack_labels` compressed, as [questions, ...].

    >>> unpack_labels(pack_labels(pd.DataFrame({"label": [np.eye(2, dtype=bool)]}))).tolist()
    [[[True, False], [False, True]]]
    """
    arrays = [np.load(io.BytesIO(zlib.decompress(cell))) for cell in questions[LABEL]]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DaerError(f"all labels must have one shape, not {sorted(shapes)[:3]}")
    return np.stack(arrays)


def encode_run_lengths(mask: NDArray[np.bool_]) -> str:
    """Return the lengths of alternating runs of 0 and 1, column by column as in COCO.

    >>> encode_run_lengths(np.array([[True, False], [True, True]]))
    '0 2 1 1'
    """
    starts = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return " ".join(map(str, np.diff(starts, prepend=0, append=mask.size)))


def _pack_array(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return zlib.compress(buffer.getvalue())
