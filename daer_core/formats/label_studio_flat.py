"""Label Studio's JSON-MIN and CSV records, where imported data and answers share one level."""

import json
from collections.abc import Sequence

from daer_core.formats import answers
from daer_core.formats.interpretation import FieldHints, Record, Submission, clean_text
from daer_core.formats.label_studio_regions import (
    DATA_KEYS,
    REJECTION_REASON,
    Region,
    add_regions,
    get_latest,
    read_provenance,
    read_task_data,
)
from daer_core.formats.tables import Table, normalize_name

_METADATA_KEYS = {
    normalize_name(name): name
    for name in (
        *("id", "annotator", "annotation_id", "created_at", "updated_at"),
        *("lead_time", "agreement", "history", "prompt"),
    )
}
# The CSV export renames a data column that has the name of a control.
_DATA_PREFIX = "_data_"


def is_csv_header(keys: set[str]) -> bool:
    return {"id", "annotator", "annotationid"} <= keys


def read_csv_records(table: Table) -> dict[int, Record]:
    """The rows of a CSV export as JSON-MIN has them."""
    names = [_METADATA_KEYS.get(normalize_name(name), name) for name in table.cells.columns]
    records = {}
    for row, cells in zip(table.cells.index, table.cells.to_numpy(object), strict=True):
        record = {
            name: _parse_cell(cell, f"{table.path}, row {row}", name)
            for name, cell in zip(names, cells, strict=True)
        }
        for name in names:
            if name.startswith(_DATA_PREFIX):
                value, data_name = record.pop(name), name.removeprefix(_DATA_PREFIX)
                # Another spelling of the name keeps it apart from the control.
                record |= {f"_{data_name}": value} if normalize_name(data_name) in DATA_KEYS else {}
        records[row] = record
    return records


def _parse_cell(cell: str, location: str, column: str) -> object:
    is_json = cell.startswith(('{"', "[{", '["', "[]"))
    return answers.parse_json(cell, location, column) if is_json else cell


def read_submission(record: Record, row: int) -> Submission:
    provenance = read_provenance(record, record.get("annotation_id"), record.get("id"))
    submission = Submission(row, provenance)
    photo, regions = read_task_data(record).get("photo"), []
    for key, value in record.items():
        field = clean_text(key)
        if normalize_name(field) in _METADATA_KEYS:
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                if region_type := _infer_region_type(item):
                    regions.append(Region(field, region_type, item, item))
                    continue
                item = json.dumps(item)
            if (
                (text := clean_text(item))
                and text != photo
                and normalize_name(field) not in DATA_KEYS
            ):
                submission.texts.setdefault(field, []).append(text)
    add_regions(submission, regions)
    # One control gives bare text for a single selection, and an object for several.
    for field in submission.texts.keys() & submission.choices.keys():
        submission.choices[field] += submission.texts.pop(field)

    has_content = submission.clicks or submission.values or submission.unsupported
    if not provenance["answer"] and not regions and ("annotation_id" in record or not has_content):
        submission.state = answers.PENDING
    elif get_latest(record.get("history")).get("action") == "rejected":
        submission.state, submission.reason = answers.REJECTED, REJECTION_REASON
    return submission


def _infer_region_type(value: Record) -> str:
    """These formats drop a result's `type`, but its value has a key of that name."""
    for key in value:
        if key in ("choices", "taxonomy") or key.endswith("labels"):
            return clean_text(key)
    if value.keys() & {"height", "radiusX", "points", "rle"}:
        return "shape" if value.keys() & {"x", "points", "rle"} else ""
    if "x" in value or "original_width" in value:
        return "keypoint"
    return next((key for key in ("text", "rating", "number") if key in value), "")


def collect_hints(records: Sequence[Record], submissions: Sequence[Submission]) -> FieldHints:
    probable_data: set[str] = set()
    for keys in {tuple(record) for record in records}:
        # JSON-MIN's order is data, `id`, controls, `annotator`. CSV sorts its columns.
        if "id" in keys and "annotator" in keys[keys.index("id") :]:
            probable_data.update(keys[: keys.index("id")])
    return FieldHints(
        certain_data={f for s in submissions if s.state == answers.PENDING for f in s.texts},
        probable_data=probable_data,
    )
