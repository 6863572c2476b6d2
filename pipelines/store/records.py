"""A task's records, which hold its answer log. None is ever changed or deleted.

They are neither in git nor DVC outputs, since a checkout would roll those back. DVC carries a
replica instead, and daer copies each record that only one of the two has to the other.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from daer_core.errors import DaerError
from pipelines.store.files import DigestCache, hold_lock, write_atomically
from pipelines.store.migration import list_format_1_records, migrate_records
from pipelines.store.record_files import (
    MANIFEST,
    REPORTS,
    TASK_DIRECTORIES,
    BatchVersion,
    Record,
    read_record,
    write_record,
)

if TYPE_CHECKING:
    from daer_core.requery.log import AnswerLog

# No task can have this name, so it was no DVC output in any earlier commit.
LOG_DIRECTORY = "records/event-log"
ANNOTATOR_KEY = "annotators.key"
_PLANS_WITH_PICTURES = 10


def get_replica_path(task: str) -> str:
    return f"artifacts/{task}/records"


class RecordLog:
    """Call `refresh` first. `lineages` has each batch's versions, with those under former names."""

    def __init__(self, root: Path, task: str, digests: DigestCache, lock_directory: Path) -> None:
        self.task, self._root, self._digests, self._locks = task, root, digests, lock_directory
        self._directory = root / LOG_DIRECTORY / task
        self._replica = root / get_replica_path(task)
        self._cache: dict[str, Record] = {}
        self.records: list[Record] = []
        self.lineages: dict[str, list[BatchVersion]] = {}
        self.withdrawn_files: frozenset[str] = frozenset()

    def lock(self) -> AbstractContextManager[FileLock]:
        """Held from reading the log to appending the record that follows from it."""
        return hold_lock(self._locks, f"{self.task}/records")

    def refresh(self) -> "RecordLog":
        """Take in pulled and format 1 records, complete the replica, and read the new records."""
        if self._list_names(self._directory) != self._list_names(self._replica):
            self._synchronize_replica()
        records = [self._read_record(path.name) for path in sorted(self._directory.glob("[0-9]*"))]
        migrations = [record for record in records if record.migrated]
        legacy = list_format_1_records(self._root, self.task)
        if {path.name for path in legacy} - {n for old in migrations for n in old.migrated}:
            with self._lock_writes():
                write_record(self._directory, *migrate_records(legacy, self.task))
            return self.refresh()
        # A later migration includes the earlier ones.
        self.records = [record for record in records if record not in migrations[:-1]]
        self.withdrawn_files = frozenset(
            file_id for record in self.records for file_id in record.withdrawn_files
        )
        self.lineages = _trace_lineages([v for record in self.records for v in record.batches])
        return self

    def append(
        self,
        record: Record,
        additions: "AnswerLog | None" = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        """Store `record` with its rows and text `files`, and publish. The caller holds `lock`."""
        contents = {name: text.encode() for name, text in (files or {}).items()}
        if additions:
            tables = {name: rows for name, rows in additions.tables.items() if len(rows)}
            contents |= {f"{name}.parquet": rows.to_parquet() for name, rows in tables.items()}
            current = additions.questions[~additions.questions["is_replaced"]]
            photos = dict(zip(current["location"], current["content_id"], strict=True))
            record = replace(record, photos=record.photos | photos)
        with self._lock_writes():
            write_record(self._directory, record, contents)
        self.refresh().publish()

    @property
    def last_number(self) -> int:
        return max((record.number for record in self.records), default=0)

    def create_name(self) -> str:
        """Colleagues who plan at the same time get the same number, but not the same name."""
        return f"{self.last_number + 1:06}-{secrets.token_hex(4)}"

    def load_log(self, last_number: int | None = None) -> "AnswerLog":
        """Return the log, or with `last_number` its state after that record."""
        import pyarrow as pa
        from pyarrow import parquet

        from daer_core.requery.log import SCHEMAS, AnswerLog, conform_table

        records = [r for r in self.records if last_number is None or r.number <= last_number]
        withdrawn = frozenset(file_id for record in records for file_id in record.withdrawn_files)
        tables = {}
        for name in SCHEMAS:
            file = f"{name}.parquet"
            if parts := [
                parquet.ParquetFile(self._find_intact_copy(record, file)).read(use_threads=False)
                for record in records
                if file in record.files
            ]:
                joined = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
                rows = joined.to_pandas(ignore_metadata=True)
                # An earlier record lacks the columns that came later.
                tables[name] = conform_table(
                    name, rows, *(c for c in rows if c not in SCHEMAS[name])
                )
        return AnswerLog(**tables, withdrawn_files=withdrawn)

    def get_times(self) -> dict[str, str]:
        return {record.name: record.created_at for record in self.records}

    def load_annotator_key(self) -> bytes:
        """Return the key of annotators' pseudonyms, which is created on first use.

        It lies beside the records, where neither git nor DVC takes it.
        """
        path = self._directory.parent / ANNOTATOR_KEY
        with self._lock_writes(), hold_lock(self._locks, ANNOTATOR_KEY):
            if not path.exists():
                write_atomically(path, secrets.token_hex().encode())
                path.chmod(0o600)
        return path.read_bytes().strip()

    def get_photos(self) -> dict[str, str]:
        """Return the content id that each photo in the log last had, by its location."""
        return {key: value for record in self.records for key, value in record.photos.items()}

    def get_current_plans(self) -> dict[str, tuple[Record, BatchVersion]]:
        """Return the latest plan of each batch that is not withdrawn, oldest first."""
        plans: dict[str, tuple[Record, BatchVersion]] = {}
        for record in self.records:
            for version in record.batches:
                if version.summary and version.file_id not in self.withdrawn_files:
                    plans.pop(version.name, None)
                    plans[version.name] = record, version
        return plans

    def load_worst_panels(self) -> dict[str, Any]:
        """Return the pictures of the latest plans' worst seeds as JSON values, by batch."""
        latest = list(self.get_current_plans().items())[-_PLANS_WITH_PICTURES:]
        return {
            name: json.loads(self._find_intact_copy(record, "worst.json").read_bytes()).get(
                name, []
            )
            for name, (record, _) in latest
        }

    def publish(self) -> None:
        """Make the files under reports/ agree with the records."""
        expected: dict[Path, tuple[Record, str]] = {}
        outdated: set[tuple[Path, str]] = set()
        for record in self.records:
            withdrawn = {v.name for v in record.batches if v.file_id in self.withdrawn_files}
            for name in (name for name in record.files if name.startswith(REPORTS)):
                _, directory, file = name.split("/", 2)
                path = self._root / "reports" / self.task / directory / file
                if directory in TASK_DIRECTORIES:
                    expected |= {} if path.exists() else {path: (record, name)}
                elif file.rpartition(".")[0] in withdrawn:
                    outdated.add((path, record.files[name]))
                else:
                    expected[path] = record, name
        for path, digest in outdated:
            if path not in expected and self._digests.hash_file(path) == digest:
                path.unlink()
        for path, (record, name) in expected.items():
            if self._digests.hash_file(path) != record.files[name]:
                write_atomically(path, self._find_intact_copy(record, name).read_bytes())

    def _lock_writes(self) -> AbstractContextManager[FileLock]:
        # Git must ignore the log under the .gitignore of any commit.
        write_atomically(self._directory.parent / ".gitignore", b"*\n")
        return hold_lock(self._locks, f"{self.task}.record-writes", "writing a record")

    def _synchronize_replica(self) -> None:
        with self._lock_writes():
            for source, target in (
                (self._directory, self._replica),
                (self._replica, self._directory),
            ):
                for name in set(self._list_names(source)) - set(self._list_names(target)):
                    record = self._read_record(name)
                    files = {
                        file: self._find_intact_copy(record, file).read_bytes()
                        for file in record.files
                    }
                    write_record(target, record, files)

    @staticmethod
    def _list_names(directory: Path) -> list[str]:
        # A checkout can leave a record's empty directories behind.
        return sorted(path.parent.name for path in directory.glob(f"[0-9]*/{MANIFEST}"))

    def _read_record(self, name: str) -> Record:
        if name not in self._cache:
            record = read_record(self._directory / name) or read_record(self._replica / name)
            if record is None:
                raise _build_damage_error(self._directory / name / MANIFEST)
            self._cache[name] = record
        return self._cache[name]

    def _find_intact_copy(self, record: Record, name: str) -> Path:
        """Return the path of an intact copy of a record's file."""
        paths = [directory / record.name / name for directory in (self._directory, self._replica)]
        if self._digests.hash_file(paths[0]) == record.files[name]:
            return paths[0]
        if self._digests.hash_file(paths[1]) != record.files[name]:
            raise _build_damage_error(paths[0])
        if paths[0].parent.exists():
            write_atomically(paths[0], paths[1].read_bytes())
        return paths[1]


def _trace_lineages(versions: Sequence[BatchVersion]) -> dict[str, list[BatchVersion]]:
    lineages: dict[str, list[BatchVersion]] = {}
    ancestors: dict[str, list[BatchVersion]] = {}
    # A renamed file's old name stays valid until another file takes it.
    renamed: dict[str, list[BatchVersion]] = {}
    for version in versions:
        moved = renamed.pop(version.name, [])
        lineage = [other for other in lineages.get(version.name, []) if other not in moved]
        if inherited := ancestors.get(version.source or ""):
            lineage += [other for other in inherited if other not in lineage]
            if version.is_move:
                renamed[inherited[-1].name] = inherited
        lineages[version.name] = ancestors[version.file_id] = [*lineage, version]
    return lineages


def _build_damage_error(path: Path) -> DaerError:
    return DaerError(
        f"{path} is missing or altered, and so is its replica in artifacts/. A record cannot be "
        "made again: copy the file from a backup, or from a clone after `dvc pull`"
    )
