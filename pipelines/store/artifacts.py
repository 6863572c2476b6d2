"""The store: a directory for each step's result, with a manifest of what produced it."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from assets.artifacts import CheckResult
from daer_core.data.hashing import compute_file_digest
from pipelines.store.files import (
    DigestCache,
    create_lock,
    hash_json,
    read_checksummed_json,
    write_atomically,
)

FORMAT = 1
MANIFEST = "cell.json"
# The name of a stage's step where it has only one.
SINGLE_RUN = "all"
# Files under this prefix are also copied to the same path in the workspace.
REPORTS = "reports/"
# A hash of each thing that decides a result, by its description.
Fingerprint = dict[str, str]


@dataclass(frozen=True, order=True)
class StepKey:
    task: str
    stage: str
    run: str = SINGLE_RUN

    @property
    def asset_name(self) -> str:
        return f"{self.task}/{self.stage}"

    def __str__(self) -> str:
        return self.asset_name if self.run == SINGLE_RUN else f"{self.asset_name}/{self.run}"


@dataclass(frozen=True)
class Manifest:
    """`files` has each file's digest by its path, and `metadata` JSON values for the UI."""

    fingerprint: Fingerprint
    files: dict[str, str]
    metadata: dict[str, Any]
    checks: dict[str, CheckResult]

    @property
    def failed_checks(self) -> list[str]:
        return [name for name, check in self.checks.items() if not (check.passed or check.warning)]


class Store:
    def __init__(self, root: Path, digests: DigestCache, lock_directory: Path) -> None:
        self._root, self._digests, self._lock_directory = root, digests, lock_directory
        self._staging_root = root / "artifacts" / ".staging"

    def get_directory(self, key: StepKey) -> Path:
        return self._root / "artifacts" / key.task / key.stage / key.run

    def read_manifest(self, key: StepKey) -> Manifest | None:
        """Return None if `key` was never stored, or its manifest is altered."""
        path = self.get_directory(key) / MANIFEST
        return read_checksummed_json(path, FORMAT, "cell", "seal", _parse_manifest)

    def find_damaged_files(self, key: StepKey, manifest: Manifest) -> list[str]:
        directory = self.get_directory(key)
        return [
            name
            for name, digest in manifest.files.items()
            if self._digests.hash_file(f"{directory}/{name}") != digest
        ]

    def commit(
        self,
        key: StepKey,
        fingerprint: Fingerprint,
        contents: Mapping[str, object],
        metadata: Mapping[str, object],
        checks: Mapping[str, CheckResult],
    ) -> Manifest:
        """Write `contents`, by path, and rename them into place. The caller holds the lock."""
        staging_directory = self._staging_root / str(key).replace("/", ".")
        shutil.rmtree(staging_directory, ignore_errors=True)
        new, directory = staging_directory / "new", self.get_directory(key)
        try:
            new.mkdir(parents=True)
            files = {name: write_value(new / name, value) for name, value in contents.items()}
            manifest = Manifest(fingerprint, files, dict(metadata), dict(checks))
            fields = asdict(manifest)
            write_value(
                new / MANIFEST, {"format": FORMAT, "seal": hash_json(fields), "cell": fields}
            )
            directory.parent.mkdir(parents=True, exist_ok=True)
            # No report may outlive the result that it came from.
            previous = self.read_manifest(key)
            for name in previous.files if previous else ():
                if name.startswith(REPORTS):
                    (self._root / name).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                directory.rename(staging_directory / "old")
            new.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        return manifest

    def find_unpublished(self, manifest: Manifest) -> list[str]:
        return [
            name
            for name, digest in manifest.files.items()
            if name.startswith(REPORTS) and self._digests.hash_file(self._root / name) != digest
        ]

    def publish(self, key: StepKey, manifest: Manifest) -> None:
        for name in self.find_unpublished(manifest):
            write_atomically(self._root / name, (self.get_directory(key) / name).read_bytes())

    def remove_orphans(self, declared: Iterable[StepKey]) -> None:
        """Remove killed runs' staging directories, and runs that their stage no longer has."""
        for path in self._staging_root.glob("*"):
            with suppress(Timeout), create_lock(self._lock_directory, path.name).acquire(timeout=0):
                shutil.rmtree(path, ignore_errors=True)
        directories = {self.get_directory(key) for key in declared}
        for stage in {directory.parent for directory in directories}:
            for manifest in stage.glob(f"*/{MANIFEST}"):
                if manifest.parent not in directories:
                    shutil.rmtree(manifest.parent, ignore_errors=True)


def write_value(path: Path, value: Any) -> str:
    """Write `value` in the format of the suffix of `path`, never as a pickle. Return its digest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(value, bytes):
        path.write_bytes(value)
    elif isinstance(value, str):
        path.write_bytes(value.encode())
    elif path.suffix == ".parquet":
        value.to_parquet(path, index=False)
    elif hasattr(value, "save"):
        value.save(path)
    elif path.suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in value.items()}, path)
        except SafetensorError as error:
            raise OSError(None, str(error), str(path)) from None
        # The library writes for the owner alone, which a shared store cannot use.
        path.chmod(path.parent.stat().st_mode & 0o666)
    else:
        path.write_bytes(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")
    return compute_file_digest(path)


def read_value(path: Path, is_lazy: bool = False) -> Any:
    """Read a file of `write_value`. If `is_lazy`, its tensors' rows are read only on use."""
    if is_lazy:
        from daer_core.nn.lazy_tensors import LazyTensors

        return LazyTensors.open(path)
    if path.suffix == ".parquet":
        import pandas as pd

        return pd.read_parquet(path)
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return json.loads(path.read_bytes())


def _parse_manifest(fields: Any) -> Manifest:
    checks = {name: CheckResult(**check) for name, check in fields["checks"].items()}
    return Manifest(**fields | {"checks": checks})
