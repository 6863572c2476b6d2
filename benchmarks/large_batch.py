"""Reading and planning a million seeds, against a tenth of that. Lower is better here."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._timing import measure_seconds
from daer_core.formats.writers import format_csv
from daer_core.planning.table_plan import plan_table
from daer_core.tasks import listing


def main() -> None:
    """The work of `daer seeds` and `daer plan`, without the start of a process."""
    small, large = (_read_and_plan(count) for count in (100_000, 1_000_000))
    print(f"ratio {large / small:.1f}")


def _read_and_plan(count: int) -> float:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(500, size=(count, 2)), columns=["x", "y"])
    table = table.assign(photo=[f"cars/{row // 5}.jpg" for row in range(count)], object="car")
    table = table.assign(keypoint="left_back_wheel", score_mine=rng.random(count))
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(file := Path(directory, "batch.csv"), index=False)
        times = [
            measure_seconds(function, 1, warm_up=False)
            for function in (
                lambda: format_csv(listing.list_seeds([file])[0]),
                lambda: format_csv(plan_table(file, "10%", None, None, None, 0.9, False, None)[0]),
            )
        ]
    print(f"{count:,} seeds: read in {times[0]:.1f} s, planned in {times[1]:.1f} s")
    return sum(times)
