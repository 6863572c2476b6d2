"""Format 1 kept a record for each plan in `records/<task>/plans/`, which was a DVC output."""

import io
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from daer_core.data.hashing import compute_file_digest
from daer_core.errors import DaerError
from pipelines.store.files import hash_json
from pipelines.store.record_files import REPORTS, TASK_DIRECTORIES, BatchVersion, Record


def list_format_1_records(root: Path, task: str) -> list[Path]:
    return sorted((root / "records" / task / "plans").glob("[0-9]*"))


def migrate_records(directories: list[Path], task: str) -> tuple[Record, dict[str, bytes]]:
    """Return one record that stands for all `directories`, and its files, which include theirs."""
    import pandas as pd

    from daer_core.requery.migration import Format1Record, convert_records

    files: dict[str, bytes] = {}
    task_files: dict[str, bytes] = {}
    records, plans = [], {}
    for directory in directories:
        metadata, contents = _read_directory(directory)
        files |= {f"format1/{directory.name}/{name}": data for name, data in contents.items()}
        # Format 1 has no timestamps, so the file system's must do.
        modified = datetime.fromtimestamp((directory / "cell.json").stat().st_mtime, UTC)
        tables = {
            name.removesuffix(".parquet"): pd.read_parquet(io.BytesIO(data))
            for name, data in contents.items()
            if name.endswith(".parquet")
        }
        batch = metadata.get("batch", "")
        record = Format1Record(
            directory.name, batch, modified.isoformat(timespec="seconds"), tables
        )
        records.append(record)
        reports = {
            REPORTS + name.removeprefix(f"reports/{task}/"): data
            for name, data in contents.items()
            if name.startswith(REPORTS)
        }
        task_files |= {n: d for n, d in reports.items() if n.split("/")[1] in TASK_DIRECTORIES}
        if metadata["kind"] == "plan":
            plans[batch] = metadata, record, reports
        elif metadata["kind"] == "removal":
            plans.pop(batch, None)

    versions, panels = [], {}
    for metadata, record, reports in sorted(plans.values(), key=lambda plan: plan[0]["position"]):
        summary = metadata["summary"] | {"created_at": record.created_at}
        versions.append(BatchVersion(record.batch, record.file_id, metadata["digest"], summary))
        files |= reports
        if "worst" in record.tables:
            panels[record.batch] = [json.loads(panel) for panel in record.tables["worst"]["panel"]]
    current = [version.file_id for version in versions]
    log = convert_records(records, current)
    files |= task_files | {"worst.json": json.dumps(panels).encode()}
    files |= {f"{name}.parquet": rows.to_parquet() for name, rows in log.tables.items()}
    names = [directory.name for directory in directories]
    photos = log.questions[log.questions["location"] != ""]
    return Record(
        # It sorts before every other record, and colleagues who migrate get the same name.
        name=f"000000-{len(names):06}-{hash_json(names)[:8]}",
        created_at=records[-1].created_at,
        batches=versions,
        withdrawn_files=[name for name in names if name not in current],
        photos=dict(zip(photos["location"], photos["content_id"], strict=True)),
        migrated=names,
    ), files


def _read_directory(directory: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    path = directory / "cell.json"
    try:
        stored = json.loads(path.read_bytes())
        cell = stored["cell"]
        is_intact = stored["seal"] == hash_json(cell) and all(
            compute_file_digest(directory / name) == digest
            for name, digest in cell["files"].items()
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise DaerError(
            f"{directory} has a missing or altered file, so it cannot be migrated; restore it "
            "from a backup, or move it out of records/ to have its batch planned anew"
        )
    names = [*cell["files"], path.name]
    return cell["metadata"], {name: (directory / name).read_bytes() for name in names}
