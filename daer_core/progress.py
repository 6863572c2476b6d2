"""Progress of long work, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yield `items` under a progress bar with `description`, out of `total` if given."""
    # A log file gets a line now and then in place of a live bar.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    tracked: Iterable[Item] = tqdm(
        items, description, total, leave=False, delay=max(interval, 1.0), mininterval=interval
    )
    return tracked
