"""COCO instances files: the study's objects in, and predicted masks out."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pycocotools import mask as coco_mask
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError
from scipy.ndimage import distance_transform_edt, find_objects

from daer_core.data.arrays import LABEL
from daer_core.data.dataset import Dataset, JsonObject, RowFilter
from daer_core.data.photos import read_photo_size
from daer_core.data.sources import Source
from daer_core.errors import DaerError, format_truncated_list
from daer_core.formats.answers import parse_json
from daer_core.formats.tables import normalize_name, read_text
from daer_core.progress import track
from daer_core.seeds.space import PhotoSize
from daer_core.tasks.segmentation.masks import Mask, build_rle, encode_mask
from daer_core.tasks.segmentation.params import DATASET

# Some tools write text where COCO has integers.
_Id = int | str
# pycocotools allocates memory in proportion to a polygon's perimeter.
_Coordinate = Annotated[float, Field(gt=-1e6, lt=1e6)]
_MIN_POLYGON_LENGTH = 6
_COLUMNS = ["photo", "path", "size", "object", "annotation_id", "is_crowd", "gold_x", "gold_y"]


class _Image(BaseModel):
    id: _Id
    file_name: str
    width: int
    height: int


class _Category(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    id: _Id
    name: str


class _RunLengths(BaseModel):
    size: tuple[int, int]
    counts: list[Annotated[int, Field(ge=0)]] | str


_Segmentation = Annotated[
    Annotated[_RunLengths, Tag("rle")] | Annotated[list[list[_Coordinate]], Tag("polygons")],
    Discriminator(lambda value: "rle" if isinstance(value, dict) else "polygons"),
]


class _Annotation(BaseModel):
    id: _Id
    image_id: _Id
    category_id: _Id
    segmentation: _Segmentation | None = None
    iscrowd: bool | None = None


class _Instances(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_objects(source: Source) -> Dataset:
    """Read the one COCO instances file in `source`, without crowd regions and empty masks.

    Returns:
        A row for each object, with `photo`, `path`, `size`, `object` (its category's name, in a
        categorical of all the names), `annotation_id`, `gold_x`, `gold_y`, and its mask as `label`.
        The metadata has what `format_predictions` needs.
    """
    name, instances = _load_instances(source)
    file, directory = source.root / name, PurePosixPath(name).parent
    images = _index_by_id(file, "images", instances.images)
    categories = _index_by_id(file, "categories", instances.categories)
    paths_by_name = defaultdict(list)
    for path in source.digests:
        paths_by_name[PurePosixPath(path).name].append(path)
    paths = {key: _find_paths(image, directory, paths_by_name) for key, image in images.items()}

    rows, checked_images = [], set()
    for annotation in track(instances.annotations, "read masks"):
        try:
            image_id = _require_id(annotation.image_id, images, "image_id")
            category = categories[_require_id(annotation.category_id, categories, "category_id")]
            image, mask = images[image_id], None
            size = (image.width, image.height)
            if not annotation.iscrowd and annotation.segmentation:
                if image_id not in checked_images:
                    _check_photo(image, paths[image_id], source.root)
                    checked_images.add(image_id)
                mask = _decode_segmentation(annotation.segmentation, size)
        except ValueError as error:
            raise DaerError(f"{file}, annotation {annotation.id}: {error}") from None
        row = [image.file_name.replace("\\", "/"), next(iter(paths[image_id]), ""), size]
        row += [category.name, str(annotation.id), bool(annotation.iscrowd)]
        if mask is not None and mask.any():
            rows.append([*row, *find_deepest_pixel(mask), encode_mask(mask)])
        else:
            rows.append([*row, None, None, None])

    kept = RowFilter(pd.DataFrame(rows, columns=[*_COLUMNS, LABEL]), "objects")
    kept.drop_rows(kept.rows["is_crowd"].astype(bool), "crowd region")
    kept.drop_rows(kept.rows[LABEL].isna(), "no mask")
    if kept.rows.empty:
        raise DaerError(f"{file}: none of {len(rows)} annotations has an object's `segmentation`")
    distinct = _drop_unused_namesakes(file, instances)
    names = pd.Categorical(kept.rows["object"], [category.name for category in distinct])
    metadata = {
        "categories": [category.model_dump() for category in distinct],
        "images": {
            matches[0]: images[key].model_dump()
            for key, matches in paths.items()
            if len(matches) == 1
        },
    }
    return Dataset(kept.rows.drop(columns="is_crowd").assign(object=names), kept.counts, metadata)


def find_deepest_pixel(mask: Mask) -> tuple[int, int]:
    """Return the (x, y) of the maximum of the distance transform. The photo's edge bounds `mask`.

    >>> find_deepest_pixel(np.ones((3, 3), bool))
    (1, 1)
    """
    [(rows, columns)] = find_objects(mask.astype(np.uint8))
    depth = distance_transform_edt(np.pad(mask[rows, columns], 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return int(columns.start + x), int(rows.start + y)


def format_predictions(answers: pd.DataFrame, metadata: JsonObject) -> str:
    """Return a COCO instances file. The data set's photos and categories keep their ids.

    Args:
        answers: As `Task.export_predictions` takes them.
        metadata: From `read_objects`.
    """
    known_images, new_images = metadata["images"], dict[str, JsonObject]()
    next_id = _find_next_id(known_images.values())
    categories = list(metadata["categories"])
    category_ids = {normalize_name(category["name"]): category["id"] for category in categories}
    images, annotations = {}, []
    for number, row in enumerate(answers.to_dict("records"), 1):
        directory, _, path = row["location"].partition("/")
        if directory != DATASET.name or path not in known_images:
            image = new_images.setdefault(row["photo_id"], {"id": next_id + len(new_images)})
            image.setdefault("file_name", row["location"])
        else:
            image = known_images[path]
        # The log outlives a category that the user has since renamed or removed.
        if (key := normalize_name(row["object"])) not in category_ids:
            category_ids[key] = _find_next_id(categories)
            categories.append({"id": category_ids[key], "name": row["object"]})
        rle = build_rle(row["predicted_mask"], (row["photo_width"], row["photo_height"]))
        images[image["id"]] = image | {"width": rle["size"][1], "height": rle["size"][0]}
        annotations.append(
            {
                "id": number,
                "image_id": image["id"],
                "category_id": category_ids[key],
                "segmentation": rle,
                "area": int(coco_mask.area(rle)),
                "bbox": coco_mask.toBbox(rle).tolist(),
                "iscrowd": 0,
                "score": round(1 - row["score"] / 100, 6),
                **{name: row[name] for name in ("question", "instance", "status", "seed_source")},
            }
        )
    content = {"images": list(images.values()), "categories": categories}
    info = {"description": "Masks that SAM predicted from clicks"}
    return json.dumps({"info": info, **content, "annotations": annotations}) + "\n"


def _find_next_id(items: Iterable[JsonObject]) -> int:
    return 1 + max((item["id"] for item in items if isinstance(item["id"], int)), default=0)


def _load_instances(source: Source) -> tuple[str, _Instances]:
    """A file named `instances*.json` wins, as it does over COCO's own captions and keypoints."""
    paths = [PurePosixPath(name) for name in sorted(source.digests)]
    paths = [path for path in paths if path.suffix.lower() == ".json"]
    paths = [path for path in paths if path.name.lower().startswith("instances")] or paths
    contents = {}
    for path in paths:
        content = parse_json(read_text(source.root / path), str(source.root / path))
        if len(paths) == 1 or (isinstance(content, dict) and "annotations" in content):
            contents[str(path)] = content
        if len(contents) > 1:
            raise DaerError(
                f"{source.root}: expected one COCO instances file, but there are "
                f"{' and '.join(contents)}; keep only the study's"
            )
    if not contents:
        raise DaerError(f"{source.root}: there is no COCO instances file (*.json)")
    [(name, content)] = contents.items()
    try:
        return name, _Instances.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"]))
        cause = f"{location}: {detail['msg']}" if location else "it is not a JSON object"
        raise DaerError(f"{source.root / name}: not a COCO instances file: {cause}") from None


def _index_by_id(file: Path, section: str, items: Sequence[Any]) -> dict[str, Any]:
    indexed: dict[str, Any] = {}
    for item in items:
        if indexed.setdefault(str(item.id), item) != item:
            raise DaerError(f"{file}: two of the `{section}` have the id {item.id}")
    return indexed


def _require_id(value: _Id, items: Mapping[str, object], field: str) -> str:
    if str(value) not in items:
        raise ValueError(f"its {field} {value} is not listed in the file")
    return str(value)


def _find_paths(
    image: _Image, directory: PurePosixPath, paths_by_name: Mapping[str, list[str]]
) -> list[str]:
    """Return the files that `image` may be: by its path from `directory`, else by its end."""
    name = PurePosixPath(image.file_name.replace("\\", "/"))
    paths = paths_by_name.get(name.name, [])
    for exact in (directory / name, name):
        if str(exact) in paths:
            return [str(exact)]
    return [path for path in paths if path.endswith(f"/{name}")] or paths


def _check_photo(image: _Image, paths: Sequence[str], root: Path) -> None:
    if not paths:
        raise ValueError(f"its photo {image.file_name!r} is not under {root}")
    if len(paths) > 1:
        raise ValueError(f"its photo {image.file_name!r} could be {format_truncated_list(paths)}")
    width, height = read_photo_size(root / paths[0])
    if (width, height) != (image.width, image.height):
        raise ValueError(
            f"its photo {paths[0]} is displayed at {width} x {height} pixels, but `images` has "
            f"{image.width} x {image.height}; was it resized, or its EXIF rotation ignored?"
        )


def _decode_segmentation(
    segmentation: _RunLengths | list[list[float]], size: PhotoSize
) -> Mask | None:
    width, height = size
    if isinstance(segmentation, list):
        if any(len(polygon) % 2 for polygon in segmentation):
            raise ValueError("a polygon has an odd number of coordinates")
        # pycocotools would take two points for a box.
        if not (polygons := [p for p in segmentation if len(p) >= _MIN_POLYGON_LENGTH]):
            return None
        rle = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    elif segmentation.size != (height, width):
        raise ValueError(f"its `size` is {list(segmentation.size)}, not [{height}, {width}]")
    elif isinstance(segmentation.counts, str):
        if not _covers_pixels(segmentation.counts, width * height):
            raise ValueError(f"its `counts` add up to less than {width} x {height}")
        rle = build_rle(segmentation.counts, size)
    elif (total := sum(segmentation.counts)) != width * height:
        raise ValueError(f"its `counts` add up to {total}, not {width} x {height}")
    else:
        rle = coco_mask.frPyObjects(segmentation.model_dump(), height, width)
    return np.asarray(coco_mask.decode(rle), bool)


def _covers_pixels(counts: str, pixel_count: int) -> bool:
    """pycocotools refuses too many pixels, but fills missing ones with uninitialized memory."""
    try:
        coco_mask.decode(build_rle(counts, (pixel_count - 1, 1)))
    except ValueError:
        return True
    return False


def _drop_unused_namesakes(file: Path, instances: _Instances) -> list[_Category]:
    """Clicks name their category. Roboflow adds an unused parent, often under the same name."""
    used_ids = {str(annotation.category_id) for annotation in instances.annotations}
    distinct: dict[str, _Category] = {}
    for category in sorted(instances.categories, key=lambda item: str(item.id) not in used_ids):
        first = distinct.setdefault(normalize_name(category.name), category)
        if first != category and str(category.id) in used_ids:
            raise DaerError(
                f"{file}: the categories {first.id} and {category.id} are both named "
                f"{category.name!r}; rename or merge them"
            )
    return [category for category in instances.categories if category in distinct.values()]
