"""From the rows of a file to the photos and questions that they are about."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from daer_core.data.dataset import compute_question_ids
from daer_core.data.frames import is_in
from daer_core.data.hashing import assign_folds, compute_content_id, compute_file_digest
from daer_core.data.photos import BOX_COLUMNS
from daer_core.errors import DaerError, format_error
from daer_core.formats.answers import Answers
from daer_core.requery.photo_directories import (
    Photo,
    PhotoDirectories,
    PhotoDirectory,
    PhotoNotFoundError,
)
from daer_core.seeds.space import SeedSpace

_PHOTO_COLUMNS = ["photo", "photo_id", "file", "digest", "location", "content_id", "url", "size"]


@dataclass(frozen=True)
class ImageIndex:
    """The photos that a batch may name: the data set's, and any in the photo directories.

    Without `directories`, a photo is named by any path, and the data set's files are not read.
    """

    questions: pd.DataFrame
    views: pd.DataFrame
    directories: PhotoDirectories | None
    dataset_name: str

    @cached_property
    def questions_by_id(self) -> pd.DataFrame:
        questions = self.questions.set_index("question")
        # The whole path, since another photo may have the same name as a data set's.
        return questions.assign(location=f"{self.dataset_name}/" + questions["path"])

    @cached_property
    def photos(self) -> "_DatasetPhotos":
        dataset = self.questions.drop_duplicates("photo").set_index("photo")
        digests = dataset["view"].map(self.views["digest"])
        return _DatasetPhotos(
            dict(zip(dataset.index, dataset["path"], strict=True)),
            dict(zip(dataset.index, digests, strict=True)),
            dict(zip(digests.iloc[::-1], dataset.index[::-1], strict=True)),
            dict(zip(dataset["path"], dataset.index, strict=True)),
            dataset["fold"],
        )


class _DatasetPhotos(NamedTuple):
    paths: dict[str, str]
    digests: dict[str, str]
    ids_by_digest: dict[str, str]
    ids_by_path: dict[str, str]
    folds: "pd.Series[int]"


def fill_from_question_ids(
    given: Answers, seed_space: SeedSpace, index: ImageIndex, logged: pd.DataFrame
) -> Answers:
    """Fill the blank cells of rows that name a question of the data set or of the log."""
    rows = given.rows.copy()
    for known in (index.questions_by_id, logged.assign(location=logged["photo"])):
        if not (is_known := is_in(rows["question"], known.index)).any():
            continue
        questions = known.loc[rows["question"][is_known]].set_axis(rows.index[is_known])
        for name, values in seed_space.describe_questions(questions).items():
            is_blank = rows[name].isna() | (rows[name] == "")
            rows[name] = rows[name].mask(is_known & is_blank, values)
        is_same = (rows["photo"] == "") | (rows["photo"] == questions["photo"].reindex(rows.index))
        rows["photo"] = rows["photo"].mask(is_known & is_same, questions["location"])
    filled = replace(given, rows=rows)
    filled.raise_for_invalid_rows(
        (rows["photo"] == "") & (rows["question"] != ""),
        "question",
        "is not in the data set or in an earlier batch, so the row must name its photo",
    )
    filled.raise_for_invalid_rows(rows["photo"] == "", "photo", "is missing")
    return filled


def attach_photos(given: Answers, seed_space: SeedSpace, index: ImageIndex) -> Answers:
    """Add the columns of `find_photos` to each row, or refuse the file."""
    references = pd.Series(given.rows["photo"].unique(), dtype="str")
    photos, errors = find_photos(references, seed_space, index)
    if errors:
        reference, error = next(iter(errors.items()))
        alike = [other for other, message in errors.items() if message == error]
        given.raise_for_invalid_rows(given.rows["photo"].isin([reference, *alike]), "photo", error)
    rows = given.rows.rename(columns={"photo": "reference"}).join(photos, on="reference")
    return replace(given, rows=rows)


def find_photos(
    references: "pd.Series[str]", seed_space: SeedSpace, index: ImageIndex
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Resolve paths, URLs and data set ids to photos, which are identified by their content.

    Returns:
        A row for each reference that resolves, and the error message for each other one.
    """
    paths, dataset_digests, ids_by_digest, ids_by_path, dataset_folds = index.photos

    def resolve_photo(reference: str, name: str) -> tuple[Photo, str, str]:
        if index.directories is None:
            if not (file := Path(reference).absolute()).is_file():
                raise PhotoNotFoundError("is not a file")
            digest = compute_file_digest(file)
            photo_id = ids_by_digest.get(digest, compute_content_id(digest))
            return (
                Photo(PhotoDirectory(str(file.parent), file.parent, ""), file.name),
                photo_id,
                digest,
            )
        dataset_directory = index.directories.get_directory(index.dataset_name)
        photo = index.directories.find_by_path(reference)
        if photo is None and name not in paths:
            photo = index.directories.find_by_name(reference)
        elif photo is None and name != reference and "/" not in reference:
            # A bare file name may be that of a new photo as well as the data set's.
            photo = index.directories.find_by_name(reference)
        if photo and photo.directory == dataset_directory and photo.path in ids_by_path:
            name = ids_by_path[photo.path]
        elif photo and (digest := compute_file_digest(photo.file)) != dataset_digests.get(name):
            name = ids_by_digest.get(digest, compute_content_id(digest))
            if name not in paths:
                return photo, name, digest
        return Photo(dataset_directory, paths[name]), name, dataset_digests[name]

    rows, errors = {}, {}
    names = seed_space.resolve_photo_ids(references, paths.keys())
    for reference, name in zip(references, names, strict=True):
        try:
            photo, photo_id, digest = resolve_photo(reference, name)
            location = f"{photo.directory.name}/{photo.path}"
            rows[reference] = [
                photo_id if photo_id in paths else location,
                photo_id,
                str(photo.file),
                digest,
                location,
                compute_content_id(digest),
                photo.url,
                seed_space.get_photo_size(photo.file),
            ]
        except PhotoNotFoundError as error:
            errors[reference] = str(error)
        except (DaerError, PermissionError) as error:
            errors[reference] = f"cannot be used: {format_error(error)}"

    photos = pd.DataFrame(rows.values(), pd.Index(list(rows), dtype="str"), _PHOTO_COLUMNS)
    photos = photos.astype(dict.fromkeys(_PHOTO_COLUMNS[:-1], "str"))
    hashed = pd.Series(assign_folds(photos["photo_id"]), photos.index)
    folds = photos["photo_id"].map(dataset_folds).fillna(hashed).astype("int64")
    sizes = pd.DataFrame(photos["size"].tolist(), photos.index, ["photo_width", "photo_height"])
    return photos.assign(fold=folds).join(sizes), errors


def assign_questions(
    given: Answers, seed_space: SeedSpace, index: ImageIndex
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Parse the seeds of rows that have their photos.

    Returns:
        A row for each mark and question that it may serve; and the marks that serve none.
    """
    marks = seed_space.parse_answers(given, index.questions)
    is_stray = marks["left"].isna()
    rows = marks[~is_stray].astype(dict.fromkeys(BOX_COLUMNS, "int64"))
    ids = identify_questions(rows)
    replace(given, rows=rows).raise_for_invalid_rows(
        (rows["question"] != "") & (rows["question"] != ids),
        "question",
        "is not about this row's photo, box and keypoint; was one of them changed?",
    )
    # A published fold goes by the question, not by its photo.
    folds = ids.map(index.questions_by_id["fold"]).fillna(rows["fold"])
    return rows.assign(question=ids, fold=folds.astype("int64")), marks[is_stray]


def identify_questions(rows: pd.DataFrame) -> "pd.Series[str]":
    return pd.Series(compute_question_ids(rows.assign(photo=rows["photo_id"])), rows.index, "str")
