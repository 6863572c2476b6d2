"""PASCAL3D+: Click-Here's keypoint tables or the original .mat files, and the authors' folds."""

import re
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from daer_core.data.dataset import OWN_STUDY, STUDY, TRAIN, Dataset, RowFilter, compute_question_ids
from daer_core.data.hashing import assign_folds
from daer_core.data.photos import BOX_COLUMNS
from daer_core.data.sources import Source
from daer_core.errors import DaerError
from daer_core.formats.seed_files import read_answers
from daer_core.formats.tables import (
    read_integers,
    read_numbers,
    read_table,
    read_text,
    require_columns,
)
from daer_core.formats.urls import extract_path
from daer_core.params import FOLDS
from daer_core.progress import track
from daer_core.seeds.grid import is_inside_box, normalize_points
from daer_core.tasks.viewpoint.keypoints import (
    CLICK_COLUMNS,
    GRID,
    KEYPOINTS,
    OBJECT_IDS,
    OBJECTS,
    parse_keypoint_classes,
)

TABLES = {TRAIN: "veh_pascal3d_kp_train.csv", STUDY: "veh_pascal3d_kp_valid.csv"}
ANGLES = ["azimuth", "elevation", "tilt"]
_BOX = ["bboxTLX", "bboxTLY", "bboxBRX", "bboxBRY"]
_POINT = ["imgKeyptX", "imgKeyptY"]
_POSE = ["azimuthClass", "elevationClass", "rotationClass"]
COLUMNS = ["imgPath", *_BOX, *_POINT, "keyptClass", "objClass", *_POSE]
DATASET_PATH = re.compile(r"(?:^|.*/)(Images/[a-z]+_(?:pascal|imagenet)/([^/]+)\.\w+)$")

LISTS = "PASCAL/VOCdevkit/VOC2012/ImageSets/Main"
_ANNOTATION_COLUMNS = [*BOX_COLUMNS, "kind", "gold_x", "gold_y", *ANGLES, "has_pose"]


def read_pascal3d(source: Source) -> Dataset:
    """Read Click-Here's tables in `source` if they are there, else the .mat annotations."""
    if any(name in source.digests for name in TABLES.values()):
        tables = [read_keypoints(source.root / n).assign(split=s) for s, n in TABLES.items()]
        filters = filter_keypoints(pd.concat(tables, ignore_index=True))
    else:
        annotated = read_annotations(source)
        filters = filter_keypoints(annotated.rows)
        filters.counts = annotated.counts | filters.counts
    if OWN_STUDY in source.digests:
        own = read_own_keypoints(source.root / OWN_STUDY)
        filters.rows = pd.concat([filters.rows, own], ignore_index=True)
        filters.counts["own keypoints"] = len(own)
    filters.drop_overlap()
    questions = filters.rows
    position = normalize_points(questions["gold_x"], questions["gold_y"], questions)
    return Dataset(questions.assign(gold=GRID.find_cells(position)), filters.counts)


def filter_keypoints(keypoints: pd.DataFrame) -> RowFilter:
    """Drop the `keypoints` that have an empty box or lie outside it."""
    filters = RowFilter(keypoints, "keypoints")
    rows = filters.rows
    filters.drop_rows(
        (rows["right"] <= rows["left"]) | (rows["bottom"] <= rows["top"]), "empty box"
    )
    rows = filters.rows
    filters.drop_rows(
        ~is_inside_box(rows["gold_x"], rows["gold_y"], rows), "keypoint outside its box"
    )
    return filters


def read_keypoints(path: Path) -> pd.DataFrame:
    """Read one of Click-Here's keypoint tables at `path`."""
    table = read_table(path, require_columns(*COLUMNS))
    if table.cells.empty:
        raise DaerError(f"{path}: the table has no keypoints")
    whole = read_integers(table, *_BOX, "keyptClass", "objClass", *_POSE)
    point = read_numbers(table, *_POINT)
    kinds = whole["keyptClass"]
    table.raise_for_invalid_rows(
        ~kinds.between(0, len(KEYPOINTS) - 1), "keyptClass", "is not from 0 to 33"
    )
    vehicles = kinds.map(lambda kind: KEYPOINTS[kind][0])
    table.raise_for_invalid_rows(
        whole["objClass"] != vehicles.map(OBJECT_IDS), "objClass", "does not have that keyptClass"
    )
    table.raise_for_invalid_rows(
        whole["bboxTLX"] < 0, "bboxTLX", "is negative; give the object's box"
    )
    table.raise_for_invalid_rows(table["imgPath"] == "", "imgPath", "is missing")

    # The Caffe version's tables hold whole paths, and add 360 x objClass to each angle.
    paths = table["imgPath"].str.replace("\\", "/").str.replace(DATASET_PATH, r"\1", regex=True)
    rows = pd.DataFrame({"photo": paths.map(lambda path: Path(path).stem), "path": paths})
    rows[BOX_COLUMNS] = whole[_BOX]
    rows["kind"], rows["class"] = kinds, vehicles
    rows[["gold_x", "gold_y"]] = point
    rows[ANGLES] = whole[_POSE] % 360
    rows.insert(0, "question", compute_question_ids(rows))
    return rows.reset_index(drop=True)


def read_own_keypoints(path: Path) -> pd.DataFrame:
    """Read a plain table of gold clicks with their boxes and `ANGLES`, as study questions."""
    given = read_answers(path, (*CLICK_COLUMNS, *BOX_COLUMNS, *ANGLES))
    rows = given.rows
    for name in ("x", "left"):
        given.raise_for_invalid_rows(rows[name].isna(), name, "is missing")
    is_empty = (rows["right"] <= rows["left"]) | (rows["bottom"] <= rows["top"])
    given.raise_for_invalid_rows(
        is_empty | ~is_inside_box(rows["x"], rows["y"], rows),
        "x",
        "and y must lie in a box with an area",
    )
    paths, kinds = (
        rows["photo"].str.replace("\\", "/").str.removeprefix("./"),
        parse_keypoint_classes(given),
    )
    own = pd.DataFrame({"photo": paths, "path": paths, "kind": kinds, "split": STUDY})
    own[BOX_COLUMNS] = rows[BOX_COLUMNS].round().astype("int64")
    own["class"], own[["gold_x", "gold_y"]] = (
        [KEYPOINTS[kind][0] for kind in kinds],
        rows[["x", "y"]],
    )
    angles = read_numbers(given.fields, *ANGLES).loc[rows["row"]].round().astype("int64")
    own[ANGLES] = angles.to_numpy() % 360
    return own.assign(question=compute_question_ids(own))


def read_annotations(source: Source) -> RowFilter:
    """Read the .mat files in `source`, by the rule behind Click-Here's tables."""
    files = [
        (vehicle, Path(name))
        for vehicle in OBJECTS
        for name in sorted(source.digests)
        if name.startswith(f"Annotations/{vehicle}_pascal/")
    ]
    if not files:
        raise DaerError(
            f"{source.root}: there is no {TABLES[TRAIN]}, nor any Annotations/car_pascal/*.mat; "
            "copy both keypoint tables there from the authors' kcve/csv_files"
        )
    splits = {
        photo: split
        for split, name in ((TRAIN, "train.txt"), (STUDY, "val.txt"))
        for photo in read_text(source.root / LISTS / name).split()
    }
    matches = []
    for vehicle, name in track(files, "read annotations"):
        where = [name.stem, f"Images/{vehicle}_pascal/{name.stem}.jpg", vehicle]
        try:
            matches += [where + row for row in _parse_annotation(source.root / name, vehicle)]
        except Exception as error:  # SciPy's reader raises many kinds on a damaged file
            cause = f"it has no field {error}" if isinstance(error, KeyError) else error
            raise DaerError(f"{source.root / name}: not a PASCAL3D+ annotation: {cause}") from None

    rows = pd.DataFrame(matches, columns=["photo", "path", "class", *_ANNOTATION_COLUMNS])
    filters = RowFilter(rows.assign(split=rows["photo"].map(splits)), "marked keypoints")
    filters.drop_rows(filters.rows["split"].isna(), "in neither of VOC's lists")
    filters.drop_rows(~filters.rows.pop("has_pose").astype(bool), "no fitted pose")
    filters.rows.insert(0, "question", compute_question_ids(filters.rows))
    return filters


def _parse_annotation(path: Path, vehicle: str) -> Iterator[list[Any]]:
    objects = scipy.io.loadmat(path, simplify_cells=True)["record"]["objects"]
    # Squeezing turns a list of one object into the object itself.
    for item in [objects] if isinstance(objects, dict) else objects:
        if item["class"] != vehicle or not isinstance(item.get("anchors"), dict):
            continue
        fitted = item["viewpoint"] if isinstance(item["viewpoint"], dict) else {}
        angles = [fitted.get(name, 0) for name in ("azimuth", "elevation", "theta")]
        pose = [float(angle) if np.size(angle) else 0.0 for angle in angles]
        # The files count from 1, perhaps in unsigned numbers.
        box = [round(float(side)) - 1 for side in np.reshape(item["bbox"], 4)]
        for kind, (owner, name) in enumerate(KEYPOINTS):
            anchor = item["anchors"].get(name) if owner == vehicle else None
            if isinstance(anchor, dict) and np.size(anchor["location"]):
                point = [round(float(at) - 1, 6) for at in np.reshape(anchor["location"], 2)]
                yield [*box, kind, *point, *(round(angle) % 360 for angle in pose), any(pose)]


def select_click_files(files: Sequence[Path]) -> list[Path]:
    """Return `files` without what the authors' `csv_files` holds beside the clicks.

    That is keypoint tables, and each val_N.csv that only repeats rows of the test_N.csv files.
    """

    def read_lines(*paths: Path) -> set[bytes]:
        return {line for path in paths for line in path.read_bytes().splitlines()}

    def has_new_clicks(path: Path) -> bool:
        if path.match("val_?.csv"):
            fold_files = (file for file in files if file.match("test_?.csv"))
            return not read_lines(path) <= read_lines(*fold_files)
        with path.open("rb") as file:
            return path.name not in TABLES.values() and not file.readline().startswith(b"imgPath,")

    return list(filter(has_new_clicks, files))


def assign_published_folds(questions: pd.DataFrame, crowd: Source) -> pd.DataFrame:
    """Take the authors' folds from their files test_0.csv to test_4.csv in `crowd`.

    They go by path, so a photo in two class directories can be in two. The rest go by hash.
    """
    folds = {}
    for fold in range(FOLDS):
        name = f"test_{fold}.csv"
        if name not in crowd.digests:
            raise DaerError(
                f"{crowd.root}: there is no {name}, which `folds: published` needs; "
                "for other clicks, set `folds: hashed`"
            )
        for url in read_answers(crowd.root / name, CLICK_COLUMNS).rows["photo"].unique():
            if matches := DATASET_PATH.match(extract_path(url)):
                folds[matches[1]] = fold
    listed = questions["path"].map(folds).where(questions["split"] == STUDY)
    hashed = pd.Series(assign_folds(questions["photo"]), questions.index)
    return questions.assign(fold=listed.fillna(hashed).astype("int64"))


def resolve_pascal_ids(
    references: "pd.Series[str]", known: Set[str] = frozenset()
) -> "pd.Series[str]":
    """Replace each data set path or URL, or file name of a `known` photo, by the photo's id."""

    def resolve_id(reference: str) -> str:
        path = extract_path(reference)
        if match := DATASET_PATH.match(path):
            return match[2]
        stem = path.rpartition(".")[0]
        return stem if stem in known else reference

    return references.map({name: resolve_id(name) for name in references.unique()}).astype("str")
