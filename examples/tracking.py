"""Tracking, started from a noisy box in the first frame: a task of your own, in one file.

`python tracking.py clips` writes simulated clips, and a study of simulated boxes on them.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageSequence
from torch import Tensor

from daer_core import OwnTask

SIZE, FRAMES, SIDE = 64, 8, 12
Y, X = torch.meshgrid(torch.arange(SIZE) + 0.5, torch.arange(SIZE) + 0.5, indexing="ij")


def windows(boxes: Tensor, margin: float = 0) -> Tensor:
    """Which pixels each box (centre x, centre y, side) holds: [boxes, rows, columns]."""
    x, y, side = boxes.T[..., None, None].unbind()
    return ((X - x).abs().maximum((Y - y).abs()) <= side.clamp(min=2) / 2 + margin).float()


class Tracking(OwnTask):
    title, unit, max_loss = "Tracking from a first-frame box", "points of overlap", 100
    seed_names = output_names = ("x", "y", "side")

    def encode(self, photo: Path) -> Tensor:
        """The clip as [frames, colours, rows, columns]. Every seed shares this work."""
        with Image.open(photo) as clip:
            frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(clip)]
        return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255

    def respond(self, encoding: Tensor, seeds: Tensor) -> Tensor:
        """The task model: follow the box's colour by mean shift, and give the last frame's box."""
        colours = torch.einsum("nhw,chw->nc", windows(seeds), encoding[0])
        boxes = seeds.clone()
        for frame in encoding:
            hue = frame / frame.norm(dim=0).clamp(min=1e-6)
            alike = torch.einsum("nc,chw->nhw", torch.nn.functional.normalize(colours), hue) > 0.9
            weights = windows(boxes, margin=4) * alike
            mass = weights.sum((1, 2))[:, None]
            centres = torch.einsum("nhw,ahw->na", weights, torch.stack([X, Y])) / mass
            boxes = torch.where(mass > 0, torch.cat([centres, mass.sqrt()], dim=1), boxes)
        return boxes

    def sample(self, encoding: Tensor, count: int) -> Tensor:
        """Boxes cannot be listed, so draw some around whatever is bright."""
        bright = torch.multinomial(encoding[0].amax(0).flatten() + 1e-3, count, replacement=True)
        centres = torch.stack([X.flatten()[bright], Y.flatten()[bright]], dim=1)
        return torch.cat([centres, torch.full((count, 1), SIDE)], dim=1) + 3 * torch.randn(count, 3)

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """100 x (1 - intersection over union)."""
        ours, theirs = outputs[..., 2:].abs(), truth[..., 2:].abs()
        shared = (ours + theirs) / 2 - (outputs - truth)[..., :2].abs()
        both = shared.clamp(min=0).minimum(ours.minimum(theirs)).prod(-1)
        return 100 * (1 - both / ((ours**2 + theirs**2)[..., 0] - both + 1e-6)).clamp(0, 1)

    def is_correct(self, seeds: Tensor, gold: Tensor, errors: Tensor) -> Tensor:
        return errors < 5

    def rejector_inputs(self, encoding: Tensor, seeds: Tensor, outputs: Tensor) -> Tensor:
        """The first box's colour, and how far the tracker moved and resized it."""
        inside = windows(seeds)
        colours = torch.einsum("nhw,chw->nc", inside, encoding[0]) / SIDE**2
        return torch.column_stack([colours, seeds[:, 2], outputs[:, 2], (outputs - seeds).abs()])

    def baselines(self, encoding: Tensor, seeds: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        return {"size_change": (outputs - seeds)[:, 2].abs()}


def write_study(folder: Path, clips: int = 200) -> None:
    """A red square to follow, a green one beside it, and a crowd that sometimes slips."""
    random, rows = np.random.default_rng(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        start, turn = random.uniform(24, 40, 2), random.uniform(0, 2 * np.pi)
        starts = [start, start + 14 * np.array([np.cos(turn), np.sin(turn)])]
        paths = starts + np.arange(FRAMES)[:, None, None] * random.uniform(-2, 2, (2, 2))
        frames = [Image.new("RGB", (SIZE, SIZE)) for _ in paths]
        for frame, (target, other) in zip(frames, paths, strict=True):
            for centre, colour in ((other, (40, 200, 90)), (target, (230, 70, 40))):
                ImageDraw.Draw(frame).rectangle(
                    [*centre - SIDE / 2, *centre + SIDE / 2 - 1], colour
                )
        frames[0].save(folder / f"{number}.gif", save_all=True, append_images=frames[1:])
        seed = np.append(start, SIDE) + random.normal(0, [7, 7, 2] if number % 3 else 1.5)
        rows.append([f"{number}.gif", *seed, *start, SIDE, *paths[-1, 0], SIDE])
    names = [f"{kind}_{name}" for kind in ("seed", "gold", "truth") for name in Tracking.seed_names]
    pd.DataFrame(rows, columns=["photo", *names]).round(2).to_csv(folder / "study.csv", index=False)


if __name__ == "__main__":
    write_study(Path(sys.argv[1]))
