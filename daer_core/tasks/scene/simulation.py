"""Simulated scenes, in SUN397's layout."""

import io

import numpy as np
import openpyxl
from PIL import Image, ImageDraw

from daer_core.data.dataset import STUDY, TRAIN
from daer_core.data.photos import encode_jpeg
from daer_core.params import DemoParams
from daer_core.tasks.scene import coarse
from daer_core.tasks.scene.dataset import CLASS_LIST, LISTS

_SIZE = 48
# Classes that share a motif differ only in their light, which is what the coarse seed tells.
_CLASSES = {
    "c/colonnade/indoor": ("pillars", "indoor"),
    "c/colonnade/outdoor": ("pillars", "man-made"),
    "d/dome": ("disc", "man-made"),
    "f/forest": ("pillars", "natural"),
    "l/lamp_room": ("disc", "indoor"),
    "m/mountain": ("peak", "natural"),
    "o/orchard": ("disc", "natural + man-made"),
    "p/pyramid": ("peak", "man-made"),
    "s/staircase": ("steps", "indoor"),
    "s/sunrise": ("disc", "natural"),
    "t/terraces": ("steps", "natural + man-made"),
    "w/waterfall": ("steps", "natural"),
}
_SKY_AND_GROUND = {
    "indoor": ((205, 185, 160), (150, 115, 90)),
    "man-made": ((165, 190, 215), (130, 130, 130)),
    "natural": ((140, 185, 230), (85, 145, 85)),
    "natural + man-made": ((180, 200, 200), (140, 155, 80)),
}


def simulate_scenes(params: DemoParams) -> dict[str, bytes | str]:
    """Return the files of a simulated data set of the size `params`, by path."""
    files: dict[str, bytes | str] = {CLASS_LIST: "".join(f"/{name}\n" for name in _CLASSES)}
    names = list(_CLASSES)
    for split_index, (split, count) in enumerate(
        {TRAIN: params.training_photos, STUDY: params.study_photos}.items()
    ):
        random = np.random.default_rng([params.seed, split_index])
        paths = sorted(f"{names[n % len(names)]}/{split}_{n:06}.jpg" for n in range(count))
        files |= {
            path: encode_jpeg(_draw_scene(*_CLASSES[path.rpartition("/")[0]], random))
            for path in paths
        }
        files[LISTS[split]] = "".join(f"/{path}\n" for path in paths)
    files["Scene_hierarchy.xlsx"] = _write_hierarchy()
    return {f"sun397/{path}": content for path, content in files.items()}


def _draw_scene(motif: str, setting: str, random: np.random.Generator) -> Image.Image:
    colours = np.clip(random.normal(_SKY_AND_GROUND[setting], 19), 0, 255).astype(int)
    sky, ground = (tuple(colour) for colour in colours.tolist())
    photo = Image.new("RGB", (_SIZE, _SIZE), sky)
    canvas, ink = ImageDraw.Draw(photo), (int(random.integers(20, 110)),) * 3
    x, y = random.normal((24, 26), 2.5)
    canvas.rectangle((0, y + 6, _SIZE, max(_SIZE, y + 6)), ground)
    if motif == "pillars":
        for left in (x - 14, x - 2, x + 10):
            canvas.rectangle((left, y - 16, left + 4, y + 10), ink)
    elif motif == "disc":
        canvas.ellipse((x - 10, y - 14, x + 10, y + 6), ink)
    elif motif == "peak":
        canvas.polygon([(x - 18, y + 8), (x, y - 14), (x + 18, y + 8)], ink)
    else:
        for step in range(3):
            canvas.rectangle((x - 16 + 9 * step, y + 4 - 8 * step, x + 16, y + 8 - 8 * step), ink)
    return photo


def _write_hierarchy() -> bytes:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("SUN397")
    sheet.append([None, "Level 1"])
    sheet.append(["category", *coarse.FLAGS])
    for name, (_, setting) in _CLASSES.items():
        sheet.append([f"/{name}", *coarse.PATTERNS[coarse.NAMES.index(setting)]])
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()
