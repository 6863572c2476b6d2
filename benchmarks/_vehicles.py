"""Simulated vehicles as the evidence that viewpoint models train on."""

from pathlib import Path

import pandas as pd

from daer_core.data.dataset import index_crops
from daer_core.data.hashing import compute_file_digest
from daer_core.data.sources import Source
from daer_core.params import DemoParams
from daer_core.tasks.viewpoint import dataset, simulation


def write_vehicles(directory: Path, photo_count: int) -> tuple[pd.DataFrame, pd.DataFrame, Path]:
    """Simulate `photo_count` photos in `directory`. Return the questions, crops and photo root."""
    for name, content in simulation.simulate_vehicles(
        DemoParams(training_photos=photo_count, study_photos=1)
    ).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    root = directory / "pascal3d"
    files = {f.relative_to(root).as_posix(): compute_file_digest(f) for f in root.rglob("*.*")}
    source = Source(root, files)
    return *index_crops(dataset.read_pascal3d(source).questions, source), root
