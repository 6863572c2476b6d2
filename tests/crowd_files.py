"""Simulated files in the labelling tools' formats."""

import csv
import io
import json

WORKER, EMAIL = "A1SIMULATEDWORKER", "annotator@example.org"


def build_mturk_csv(rows, nested=False):
    """Each row has `inputs`, and `clicks` or a `choice`; perhaps an `id`, `status` and `size`."""
    lines = []
    for number, row in enumerate(rows):
        line = {"HITId": "H", "AssignmentId": row.get("id", f"S{number}"), "WorkerId": WORKER}
        line["AssignmentStatus"] = row.get("status", "Submitted")
        line |= {f"Input.{name}": value for name, value in row["inputs"].items()}
        if "choice" in row:
            answer, flat = {"category": {"label": row["choice"]}}, {"category.label": row["choice"]}
        else:
            points = [{"label": "here", "x": x, "y": y} for x, y in row["clicks"]]
            size = dict(zip(("width", "height"), row.get("size", (160, 120)), strict=True))
            answer = {"annotatedResult": {"inputImageProperties": size, "keypoints": points}}
            flat = {f"annotatedResult.inputImageProperties.{side}": n for side, n in size.items()}
            flat["annotatedResult.keypoints"] = json.dumps(points)
        flat = {"taskAnswers": json.dumps([answer])} if nested else flat
        lines.append(line | {f"Answer.{name}": value for name, value in flat.items()})
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    # Real rows stop before the last two columns.
    writer.writerows([[*lines[0], "Approve", "Reject"], *(line.values() for line in lines)])
    return text.getvalue()


def build_click_result(x, y, size=(160, 120)):
    value = {
        "x": 100 * x / size[0],
        "y": 100 * y / size[1],
        "width": 0.5,
        "keypointlabels": ["here"],
    }
    sizes = {"original_width": size[0], "original_height": size[1], "image_rotation": 0}
    return {"type": "keypointlabels", "from_name": "click", "value": value, **sizes}


def build_choices_result(*chosen, control="visibility"):
    return {"type": "choices", "from_name": control, "value": {"choices": list(chosen)}}


def build_annotation(number, *result, cancelled=False):
    by = {"id": 1, "email": EMAIL}
    return {"id": number, "completed_by": by, "was_cancelled": cancelled, "result": list(result)}


def build_exported_task(data, *annotations):
    return {
        "id": 1,
        "data": data,
        "annotations": list(annotations),
        "predictions": [],
        "drafts": [],
    }


def convert_to_json_min(tasks):
    """The JSON-MIN form of a full export."""
    records = []
    for task in tasks:
        for given in [a for a in task["annotations"] if not a["was_cancelled"]] or [None]:
            record = task["data"] | {
                "id": 1,
                "annotator": EMAIL,
                "annotation_id": given and given["id"],
            }
            for item in given["result"] if given else []:
                value = item["value"]
                if item["type"] == "choices":
                    choice, name = (
                        value if value["choices"][1:] else value["choices"][0],
                        item["from_name"],
                    )
                    # A per-region control has a result for each region.
                    is_repeat = name in record and name not in task["data"]
                    record[name] = [record[name], choice] if is_repeat else choice
                else:
                    sizes = {key: item[key] for key in ("original_width", "original_height")}
                    record.setdefault(item["from_name"], []).append(value | sizes)
            records.append(record)
    return records


def write_csv_export(tasks):
    """The CSV form of a full export: JSON-MIN's records under sorted names, with JSON in cells."""
    records = convert_to_json_min(tasks)
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted(set().union(*records)), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for record in records:
        nested = {k: json.dumps(v) for k, v in record.items() if isinstance(v, dict | list)}
        writer.writerow(record | nested)
    return text.getvalue()
