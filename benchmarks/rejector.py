"""An epoch of the cpu preset's DAER, against decoding the photo and running the task model twice
for each sample. The baseline is timed on some of the epoch's samples, and scaled to all.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from assets.params import PRESETS, read_params
from benchmarks import _vehicles
from benchmarks._timing import measure_seconds, print_speed_up
from daer_core.data.photos import BOX_COLUMNS, crop_photo, open_photo
from daer_core.evidence import Evidence, Lesson, column
from daer_core.methods.daer import Daer
from daer_core.nn.backbones import TimmBackbone
from daer_core.nn.devices import DeviceCache, choose_device, get_current_device, get_fast_dtype
from daer_core.nn.layers import merge_state_dicts
from daer_core.params import MlpConfig, RejectorParams, TrainingConfig
from daer_core.task.method import select_validation_photos
from daer_core.tasks.viewpoint import model
from daer_core.tasks.viewpoint.keypoints import GRID
from daer_core.tasks.viewpoint.params import ViewpointParams
from daer_core.tasks.viewpoint.task import ViewpointTask

# As the cpu preset has them.
BACKBONE, SIZE = "vit_small_patch14_dinov2.lvd142m", 182
_EPOCH = TrainingConfig(epochs=1, batch_size=512, learning_rate=0.005)
MODEL = MlpConfig(width=256, dropout=0.3, training=_EPOCH)
REJECTOR = RejectorParams(width=64, dropout=0.1, bins=50, seeds_per_question=16, training=_EPOCH)
_TIMED_SAMPLE_COUNT = 32


def main(photos: int = 200, device: str = "auto") -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory, DeviceCache(choose_device(device)).activate():
        compare_with_baseline(*_vehicles.write_vehicles(Path(directory), photos))


def compare_with_baseline(questions: pd.DataFrame, views: pd.DataFrame, root: Path) -> None:
    device = get_current_device()
    backbone = TimmBackbone(BACKBONE, get_fast_dtype(device), pretrained=False).to(device).eval()
    shapes = {"summary": (768,), "patches": (169, 384)}
    features = {name: torch.randn(len(views), 1, *shape) for name, shape in shapes.items()}
    evidence, head = (
        Evidence(questions, features),
        model.build_network(MODEL, features).to(device).eval(),
    )
    params = read_params(PRESETS / "cpu.yaml").scopes["viewpoint"].params
    assert isinstance(params, ViewpointParams)
    task = ViewpointTask().bind(params.model_copy(update={"model": MODEL, "rejector": REJECTOR}))
    no_seeds = pd.DataFrame({"question": [], "additional_error": []})
    response = task.compute_response(
        task.load_model(merge_state_dicts(model=head)), evidence, no_seeds
    )
    outputs = {name: values.to(device) for name, values in response.outputs.items()}
    lesson = Lesson(replace(evidence, response=outputs), response.loss.to(device), no_seeds)
    is_held_out = select_validation_photos(questions)

    @torch.no_grad()
    def run_without_cache() -> None:
        sampled = questions.iloc[:: len(questions) // _TIMED_SAMPLE_COUNT].head(_TIMED_SAMPLE_COUNT)
        crop_rows = views.iloc[sampled["view"]][["path", *BOX_COLUMNS]].itertuples(
            index=False, name=None
        )
        crops = [crop_photo(open_photo(root / row[0]), row[1:], SIZE) for row in crop_rows]
        pixels = torch.from_numpy(np.stack(crops)).to(device).permute(0, 3, 1, 2).float()
        gold = column(sampled, "gold")
        for seeds in (gold, torch.randint_like(gold, GRID.cell_count)):
            head(*backbone(pixels), column(sampled, "kind"), seeds).argmax(2).cpu()

    samples = int((~is_held_out).sum()) * REJECTOR.seeds_per_question
    print(f"an epoch has {samples:,} samples; daer's time includes its set-up and validation")
    baseline = measure_seconds(run_without_cache, 3) * samples / _TIMED_SAMPLE_COUNT
    method = Daer(task, "daer")
    elapsed = measure_seconds(
        lambda: method.fit(lesson.take(~is_held_out), lesson.take(is_held_out))
    )
    print_speed_up(baseline, elapsed)
