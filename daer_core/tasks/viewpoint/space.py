"""Clicks on a vehicle's keypoints: the point space, within each vehicle's box."""

from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daer_core.data.dataset import JsonObject
from daer_core.data.photos import BOX_COLUMNS
from daer_core.formats import answers
from daer_core.formats.answers import Answers
from daer_core.formats.choices import Vocabulary
from daer_core.formats.seed_files import read_answers
from daer_core.formats.tables import normalize_names
from daer_core.seeds.click_noise import ClickNoiseModel
from daer_core.seeds.grid import is_inside_box
from daer_core.seeds.point import LABELING_CONFIG, PointSpace
from daer_core.seeds.space import PhotoSize
from daer_core.tasks.viewpoint.dataset import resolve_pascal_ids
from daer_core.tasks.viewpoint.keypoints import (
    CLICK_COLUMNS,
    GRID,
    KEYPOINTS,
    OBJECT_OF_KIND,
    OBJECT_SPELLINGS,
    OBJECTS,
    parse_keypoint_classes,
)

# The noise model's initial weights. The maps are the keypoint's, then its left-right,
# front-back and diagonal opposites', which people and the locator confuse less and less often.
_CLICK_SHARES = (0.3, 0.3, 0.1, 0.1, 0.06, 0.02, 0.02, 0.1)
_GOLD_SHARES = (0.92, 0.02, 0.02, 0.02, 0.02)
# Label Studio does not show a region that is much thinner.
_GAP_PERCENT, _LINE_PERCENT = 1, 0.3
_BOX_CONTROL = """\
  <View style="display: none">
    <RectangleLabels name="box" toName="picture" opacity="0" strokeWidth="3">
      <Label value="object" background="#56b4e9"/>
    </RectangleLabels>
  </View>
"""


class KeypointSpace(PointSpace):
    """A question is one keypoint of the vehicle in one box. Its `kind` is the keypoint's class."""

    answer_columns = CLICK_COLUMNS

    def __init__(self) -> None:
        super().__init__(OBJECTS, GRID.side)
        self.noise_model = ClickNoiseModel(GRID, _CLICK_SHARES, _GOLD_SHARES)

    def read_answers(self, path: Path, columns: tuple[str, ...]) -> Answers:
        """A row with a scene's class in place of a click is skipped, and not read as empty."""
        return read_answers(path, columns, vocabulary=Vocabulary("coarse"))

    def resolve_photo_ids(self, references: "pd.Series[str]", known: Set[str]) -> "pd.Series[str]":
        return resolve_pascal_ids(references, known)

    def parse_kinds(self, given: Answers) -> "pd.Series[int]":
        return parse_keypoint_classes(given)

    def parse_answers(self, given: Answers, questions: pd.DataFrame) -> pd.DataFrame:
        # Where only a click's label names the keypoint, a row without a click has no question.
        is_unnamed = (given.rows["keypoint"] == "") & (given.rows["state"] != answers.SEED)
        is_unnamed &= normalize_names(given.rows["object"]).isin(OBJECT_SPELLINGS)
        unused = []
        if is_unnamed.any():
            unnamed = given.rows[is_unnamed].drop(columns=BOX_COLUMNS)
            reasons = unnamed["reason"].replace("", "the answer names no keypoint")
            unused.append(unnamed.assign(kind=0, by_model=False, reason=reasons, seed=-1))
            given = given.select_rows(~is_unnamed)

        rows = self.parse_clicks(given)
        has_box = rows["left"].notna()
        _check_boxes(given.select_rows(has_box))
        rows[BOX_COLUMNS] = rows[BOX_COLUMNS].round()
        if not has_box.all():
            matched, unmatched = _match_boxes(replace(given, rows=rows[~has_box]), questions)
            rows = pd.concat([rows[has_box], matched], ignore_index=True)
            unused.insert(0, unmatched)
        return pd.concat([self.assign_cells(rows), *unused], ignore_index=True)

    def expand_questions(self, given: Answers) -> Answers:
        """A row that names no keypoint asks for all of its vehicle's."""
        vehicles = normalize_names(given.rows["object"]).map(OBJECT_SPELLINGS).astype("str")
        rows = given.rows.assign(vehicle=vehicles)
        keypoints = pd.DataFrame(KEYPOINTS, columns=["vehicle", "keypoint"])
        is_unnamed = (rows["keypoint"] == "") & rows["vehicle"].notna()
        expanded = rows[is_unnamed].drop(columns="keypoint").merge(keypoints, on="vehicle")
        rows = pd.concat([rows[~is_unnamed], expanded])
        rows = rows.sort_values("row", kind="stable", ignore_index=True)
        return super().expand_questions(replace(given, rows=rows))

    def describe_questions(self, questions: pd.DataFrame) -> pd.DataFrame:
        names = pd.DataFrame(KEYPOINTS, columns=["object", "keypoint"])
        names = names.take(questions["kind"].to_numpy(int)).set_axis(questions.index)
        return names.join(questions[BOX_COLUMNS])

    def get_subject(self, question: Mapping[Any, Any]) -> str:
        return " ".join(KEYPOINTS[int(question["kind"])]).replace("_", " ")

    def get_labeling_config(self) -> str:
        return LABELING_CONFIG.format(regions=_BOX_CONTROL)

    def create_annotation_task(self, data: JsonObject, size: PhotoSize) -> JsonObject:
        """Show the box as a read-only prediction.

        A region intercepts the clicks that fall on it, so each side is a thin region of its own,
        a little outside the box.
        """
        width, height = size
        edges = (
            100 * np.array([data[side] for side in BOX_COLUMNS]) / (width, height, width, height)
        )
        edges += _GAP_PERCENT * np.array([-1, -1, 1, 1]) - _LINE_PERCENT / 2
        left, top, right, bottom = edges.clip(0, 100 - _LINE_PERCENT).round(2).tolist()
        box_width, box_height = round(right - left, 2), round(bottom - top, 2)
        sides = {
            "left": (left, top, _LINE_PERCENT, box_height),
            "top": (left, top, box_width, _LINE_PERCENT),
            "right": (right, top, _LINE_PERCENT, box_height),
            "bottom": (left, bottom, box_width, _LINE_PERCENT),
        }
        region = {
            "type": "rectanglelabels",
            "from_name": "box",
            "to_name": "picture",
            "readonly": True,
        }
        region |= {"original_width": width, "original_height": height, "image_rotation": 0}
        regions = []
        for name, extent in sides.items():
            value = dict(zip(("x", "y", "width", "height"), extent, strict=True))
            regions.append(region | {"id": name, "value": value | {"rectanglelabels": ["object"]}})
        keypoint = data["keypoint"].replace("_", " ")
        prompt = f"Click: {keypoint} of the {data['object']} in the box."
        prompt += " Left and right are the driver's."
        predictions = [{"model_version": "daer", "result": regions}]
        return {"data": data | {"prompt": prompt}, "predictions": predictions}


def _match_boxes(given: Answers, questions: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give clicks without a box each box of `questions` that holds them. Also return the rest."""
    marks = given.rows.drop(columns=BOX_COLUMNS).reset_index(names="mark")
    marks["vehicle"] = np.take(OBJECT_OF_KIND, marks["kind"])
    boxes = questions.assign(
        vehicle=np.take(OBJECT_OF_KIND, questions["kind"]), photo_id=questions["photo"]
    )
    matched = marks.merge(boxes[["photo_id", "vehicle", *BOX_COLUMNS]].drop_duplicates())
    given.raise_for_invalid_rows(
        ~marks["mark"].isin(matched["mark"]),
        "photo",
        "has no known box of that object; give left, top, right and bottom",
    )
    matched = matched[matched["x"].isna() | is_inside_box(matched["x"], matched["y"], matched)]
    unmatched = given.rows[~given.rows.index.isin(matched["mark"])]
    return (
        matched.drop(columns=["mark", "vehicle"]),
        unmatched.assign(reason="the click is in no box of that object", seed=-1),
    )


def _check_boxes(given: Answers) -> None:
    box = given.rows[BOX_COLUMNS].round()
    width, height = np.array(given.rows["size"].tolist()).reshape(-1, 2).T
    given.raise_for_invalid_rows(box["right"] <= box["left"], "right", "is not beyond left")
    given.raise_for_invalid_rows(box["bottom"] <= box["top"], "bottom", "is not below top")
    # A detector's box may hang over the edge, but not by the photo's own size.
    for near, far, extent in (("left", "right", width), ("top", "bottom", height)):
        given.raise_for_invalid_rows(
            (box[near] >= extent) | (box[near] < -extent), near, "is outside the photo"
        )
        given.raise_for_invalid_rows(
            (box[far] <= 0) | (box[far] > 2 * extent), far, "is outside the photo"
        )
