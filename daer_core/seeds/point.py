"""Seeds that are clicks, discretized on a square grid over a box."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from daer_core.data.dataset import JsonObject
from daer_core.data.photos import BOX_COLUMNS
from daer_core.errors import DaerError, format_truncated_list
from daer_core.formats import answers
from daer_core.formats.answers import Answers
from daer_core.formats.tables import normalize_name, normalize_names
from daer_core.seeds.click_noise import ClickNoiseModel
from daer_core.seeds.grid import Grid, is_inside_box, normalize_points, scale_to_pixels
from daer_core.seeds.markers import MAX_MARKER_RADIUS, SeedRole, draw_marker
from daer_core.seeds.panel import (
    PANEL_PIXELS,
    Case,
    Panel,
    Scale,
    overlay_heat_map,
)
from daer_core.seeds.space import (
    PhotoSize,
    SeedSpace,
    build_question_table,
)

# The most anchors along each side of the box.
_ANCHOR_SIDE = 12
# Clicks that are closer than this share of the box mean the same point.
_ALIKE_DISTANCE = 0.15
_OUTSIDE_BOX = "the click is outside its box"
# Label Studio's configuration. `regions` is for further controls of a subclass.
LABELING_CONFIG = """\
<View>
  <Header value="$prompt"/>
  <KeyPointLabels name="click" toName="picture" maxUsages="1" strokeWidth="4">
    <Label value="here" background="#e69f00" selected="true"/>
  </KeyPointLabels>
  <Choices name="visibility" toName="picture" choice="single" showInline="true">
    <Choice value="not visible"/>
  </Choices>
  <Image name="picture" value="$image" zoom="true" zoomControl="true"/>
{regions}</View>
"""


class PointSpace(SeedSpace):
    """A click on a named object, anywhere in the photo. A photo has a question for each object.

    Args:
        objects: The objects' names. A question's `kind` is an index into them.
        side: The number of grid cells along each side of the photo.
    """

    seed_columns = ("x", "y")
    answer_columns: tuple[str, ...] = ("photo", "object", "x", "y")
    question_columns = ("photo", "object")

    def __init__(self, objects: Sequence[str], side: int = 16) -> None:
        self.objects, self.grid = list(objects), Grid(side)
        self.noise_model = ClickNoiseModel(self.grid)

    @property
    def candidates(self) -> Tensor:
        """The centre (u, v) of each cell, from 0 to 1 across the box."""
        return torch.from_numpy(self.grid.centres)

    def group_candidates(self) -> tuple[Tensor, Tensor]:
        side, count = self.grid.side, min(self.grid.side, _ANCHOR_SIDE)
        lines = ((torch.arange(count) + 0.5) * side / count).long()
        nearest = ((torch.arange(side) + 0.5) * count / side).long()
        anchors, groups = lines[:, None] * side + lines, nearest[:, None] * count + nearest
        return anchors.flatten(), groups.flatten()

    def describe_seeds(self, values: Tensor, questions: pd.DataFrame) -> pd.DataFrame:
        boxes = questions[BOX_COLUMNS].to_numpy(float)
        pixels = boxes[:, :2] + values.cpu().numpy() * (boxes[:, 2:] - boxes[:, :2])
        return pd.DataFrame(pixels.round(3), questions.index, ["x", "y"])

    def compute_aggregate(self, answers: Tensor) -> tuple[str, Tensor] | None:
        medians = self._to_coordinates(answers).float().quantile(0.5, dim=1)
        return ("median", self._to_cells(medians.round().long())) if self.is_enumerable else None

    def are_alike(self, first: Tensor, second: Tensor) -> Tensor:
        offsets = self._to_coordinates(first) - self._to_coordinates(second)
        return offsets.square().sum(-1) <= (_ALIKE_DISTANCE * self.grid.side) ** 2

    def transfer_deviations(self, targets: Tensor, golds: Tensor, answers: Tensor) -> Tensor:
        offsets = self._to_coordinates(answers) - self._to_coordinates(golds)
        # Reflected, since clamping would turn many mistakes into clicks on an edge's keypoint.
        start = self._to_coordinates(targets)
        is_inside = (start + offsets >= 0) & (start + offsets < self.grid.side)
        moved = start + offsets.where(is_inside, -offsets)
        return self._to_cells(moved.clamp(0, self.grid.side - 1))

    def _to_coordinates(self, cells: Tensor) -> Tensor:
        return torch.stack([cells // self.grid.side, cells % self.grid.side], dim=-1)

    def _to_cells(self, coordinates: Tensor) -> Tensor:
        return coordinates[..., 0] * self.grid.side + coordinates[..., 1]

    def build_questions(self, table: pd.DataFrame, root: Path) -> pd.DataFrame:
        """Complete a table for `Dataset.questions`.

        Args:
            table: A row for each question: `photo` as a path from `root`, `object`, `gold_x` and
                `gold_y` in pixels, the labels, and optionally `split`.
            root: The data set's directory.
        """
        if unknown := sorted(set(table["object"]) - set(self.objects)):
            raise DaerError(
                f"the object {format_truncated_list(unknown)} is not one of {self.objects}"
            )
        sizes = {name: self.get_photo_size(root / name) for name in table["photo"].unique()}
        rows = table.assign(kind=table["object"].map(self.objects.index))
        rows = _assign_photo_boxes(
            rows.rename(columns={"object": "class"}), rows["photo"].map(sizes)
        )
        gold = self.grid.find_cells(normalize_points(rows["gold_x"], rows["gold_y"], rows))
        return build_question_table(rows.assign(gold=gold))

    def parse_answers(self, given: Answers, questions: pd.DataFrame) -> pd.DataFrame:
        rows = self.parse_clicks(given)
        return self.assign_cells(_assign_photo_boxes(rows, rows["size"]))

    def parse_kinds(self, given: Answers) -> "pd.Series[int]":
        """Return each row's `kind`, from its `object` or else from its click's label."""
        rows = given.rows
        names = rows["object"].mask(rows["object"] == "", rows["keypoint"])
        kinds = normalize_names(names).map(
            {normalize_name(name): n for n, name in enumerate(self.objects)}
        )
        if len(self.objects) == 1:
            kinds = kinds.mask(rows["object"] == "", 0)
        given.raise_for_invalid_rows(
            kinds.isna(), "object", f"is not one of {', '.join(self.objects)}"
        )
        return kinds.astype("int64")

    def parse_clicks(self, given: Answers) -> pd.DataFrame:
        """Return the rows of `given` with their `kind`, and `x` and `y` in the photo's pixels."""
        rows = given.rows.assign(kind=self.parse_kinds(given), by_model=False)
        rows[["x", "y"]] = scale_to_pixels(given, rows["size"]).round(3)
        has_no_click = (rows["state"] == answers.SEED) & rows["x"].isna()
        return rows.assign(state=rows["state"].mask(has_no_click, answers.EMPTY))

    def assign_cells(self, clicks: pd.DataFrame) -> pd.DataFrame:
        """Add each click's grid cell as `seed`. A click outside its box becomes an empty answer."""
        rows = clicks.copy()
        is_outside = rows["x"].notna() & ~is_inside_box(rows["x"], rows["y"], rows)
        if is_outside.any():
            rows.loc[is_outside, ["state", "reason"]] = answers.EMPTY, _OUTSIDE_BOX
            rows.loc[is_outside, ["x", "y"]] = np.nan
        cells = self.grid.find_cells(np.nan_to_num(normalize_points(rows["x"], rows["y"], rows)))
        return rows.assign(seed=np.where(rows["x"].notna(), cells, -1))

    def describe_questions(self, questions: pd.DataFrame) -> pd.DataFrame:
        names = np.take(self.objects, questions["kind"].to_numpy(int))
        return pd.DataFrame({"object": names}, questions.index, dtype="str")

    def get_subject(self, question: Mapping[Any, Any]) -> str:
        """Return what `question` asks for, as a figure's title gives it."""
        return self.objects[int(question["kind"])]

    def get_labeling_config(self) -> str:
        return LABELING_CONFIG.format(regions="")

    def create_annotation_task(self, data: JsonObject, size: PhotoSize) -> JsonObject:
        return {"data": data | {"prompt": f"Click the {data['object']}."}}

    def draw_case(self, case: Case) -> Panel:
        if case.values is None:
            return self.draw_clicks(case, lambda picture: picture)
        scale = Scale.from_maximum(case.max_value, case.value_label)
        values = np.reshape(case.values, (self.grid.side, -1))
        panel = self.draw_clicks(case, lambda picture: overlay_heat_map(picture, values, scale))
        return replace(panel, scale=scale)

    def draw_clicks(self, case: Case, overlay: Callable[[Image.Image], Image.Image]) -> Panel:
        """Draw the clicks of `case` on its box, after `overlay` has painted over the photo."""
        question = case.question
        left, top, right, bottom = (int(question[side]) for side in BOX_COLUMNS)
        zoom = PANEL_PIXELS / max(right - left, bottom - top)
        size = (max(1, round((right - left) * zoom)), max(1, round((bottom - top) * zoom)))
        picture = Image.new("RGB", size, "grey")
        if case.photo:
            picture = case.photo.crop((left, top, right, bottom))
            picture = picture.resize(size, Image.Resampling.LANCZOS)

        # A margin keeps a marker on the box's edge whole.
        margin = MAX_MARKER_RADIUS
        framed = Image.new("RGB", (size[0] + 2 * margin, size[1] + 2 * margin), "white")
        framed.paste(overlay(picture), (margin, margin))
        canvas = ImageDraw.Draw(framed)

        def to_canvas(x: float, y: float) -> tuple[float, float]:
            return (x - left) * zoom + margin, (y - top) * zoom + margin

        clicks = case.list_seeds_with_roles()
        if "gold_x" in question:
            clicks.insert(0, (SeedRole.GOLD, {"x": question["gold_x"], "y": question["gold_y"]}))
        for role, click in clicks:
            draw_marker(canvas, to_canvas(click["x"], click["y"]), role)
        title = f"{question['photo']}: {self.get_subject(question)}"
        return Panel(framed, title, [], roles=frozenset(role for role, _ in clicks))


def _assign_photo_boxes(rows: pd.DataFrame, sizes: "pd.Series[Any]") -> pd.DataFrame:
    width, height = np.array(sizes.tolist(), np.int64).reshape(-1, 2).T
    return rows.assign(left=0, top=0, right=width, bottom=height)
