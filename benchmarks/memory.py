"""How a viewpoint study's peak memory grows with its questions, against another version of daer."""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks._workspaces import CHECKOUT, keep_tasks, set_params, time_command

_PHOTO_COUNTS = (600, 2400)


def main(baseline: Path | None = None) -> None:
    """The demo's models on simulated vehicles. --baseline is a checkout of the other version."""
    for name, checkout in {"baseline": baseline, "daer": CHECKOUT}.items():
        if checkout is None:
            continue
        counts, gigabytes = [], []
        for photo_count in _PHOTO_COUNTS:
            with tempfile.TemporaryDirectory() as directory:
                root = Path(directory)
                time_command(root, "init", ".", checkout=checkout)
                keep_tasks(root, "viewpoint")
                set_params(root, {"viewpoint.demo.study_photos": photo_count})
                gigabytes.append(time_command(root, "run", checkout=checkout).gigabytes)
                scores = pd.read_parquet(root / "reports/viewpoint/scores.parquet")
            counts.append(scores["question"].nunique())
            print(f"{name}: {counts[-1]:,} questions, {gigabytes[-1]:.2f} GB", flush=True)
        slope = (gigabytes[1] - gigabytes[0]) * 1e6 / (counts[1] - counts[0])
        print(f"{name}: {slope:.0f} kB for each further question")
