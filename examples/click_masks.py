"""From a click on an object to its mask: a click task in one file, on simulated photos.

`python click_masks.py shapes` writes the photos, their masks, and a simulated crowd's clicks.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from daer_core import Dataset, EncoderDecoderModel, PointSpace, Source, Task, TaskInfo

PHOTO_SIZE, MASK_SIZE = 96, 24
COLOURS = {"ball": (220, 70, 50), "box": (60, 110, 220)}
# The largest RGB distance, from 0 to 1 per channel, between pixels of one object.
COLOUR_TOLERANCE = 0.25


class ColourSegmenter(EncoderDecoderModel):
    """The task model: the mask is every pixel of nearly the clicked pixel's colour."""

    def encode(self, photo: Image.Image) -> dict[str, Tensor]:
        """Computed once for each photo, and cached."""
        pixels = np.array(photo.resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BOX))
        return {"pixels": torch.from_numpy(pixels) / 255}

    def predict(self, encoding: dict[str, Tensor], seeds: Tensor, kind: int) -> dict[str, Tensor]:
        pixels = encoding["pixels"]
        columns, rows = (seeds * MASK_SIZE).long().unbind(1)
        clicked = pixels[rows, columns]
        masks = (pixels - clicked[:, None, None]).norm(dim=3) < COLOUR_TOLERANCE
        area = masks.float().mean((1, 2))
        inputs = torch.column_stack([clicked, area, torch.full_like(area, kind)])
        return {"prediction": masks, "inputs": inputs, "mask_area": area}


class ClickMasks(Task[Any]):
    info = TaskInfo("Masks from a click", loss_unit="points of IoU", max_loss=100)
    seed_space: PointSpace = PointSpace(objects=list(COLOURS), side=12)

    def load_dataset(self, source: Source) -> Dataset:
        table = pd.read_csv(source.root / "objects.csv")
        masks = [np.array(Image.open(source.root / path)) for path in table.pop("mask")]
        table["label"] = pd.Series(masks)
        return Dataset(self.seed_space.build_questions(table, source.root))

    def load_model(self, weights: dict[str, Tensor]) -> ColourSegmenter:
        return ColourSegmenter()

    def compute_loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """100 x (1 - intersection over union)."""
        intersection, union = (predictions & labels).sum((2, 3)), (predictions | labels).sum((2, 3))
        return 100 * (1 - intersection / union.clamp(min=1))


def write_study(directory: Path, photo_count: int = 120) -> None:
    """Draw a ball and a box on each photo, and clicks of which a quarter are careless."""
    random, objects, clicks = np.random.default_rng(0), [], []
    for name in ("photos", "masks", "answers"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(photo_count):
        photo, path = Image.new("RGB", (PHOTO_SIZE,) * 2, "silver"), f"photos/{index}.png"
        for name, x in zip(COLOURS, random.permutation([24, 72]), strict=True):
            centre, radius = random.uniform([x - 4, 24], [x + 4, 72]), random.uniform(12, 19)
            shape = Image.new("L", photo.size)
            canvas, corners = ImageDraw.Draw(shape), [*centre - radius, *centre + radius]
            (canvas.ellipse if name == "ball" else canvas.rectangle)(corners, 255)
            photo.paste(COLOURS[name], mask=shape)
            mask_path = f"masks/{index}_{name}.png"
            mask = np.array(shape.resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BOX)) > 127
            Image.fromarray(mask).save(directory / mask_path)
            objects.append([path, name, *centre, mask_path])
            click = random.normal(centre, 20 if random.random() < 0.25 else 3)
            clicks.append([path, name, *click.clip(0, PHOTO_SIZE)])
        photo.save(directory / path)
    table = pd.DataFrame(objects, columns=["photo", "object", "gold_x", "gold_y", "mask"])
    table.round(1).to_csv(directory / "objects.csv", index=False)
    table = pd.DataFrame(clicks, columns=["photo", "object", "x", "y"])
    table.round(1).to_csv(directory / "answers/simulated_crowd.csv", index=False)


if __name__ == "__main__":
    write_study(Path(sys.argv[1]))
