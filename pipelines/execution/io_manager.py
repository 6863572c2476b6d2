"""Between typed artifacts and the store's files."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg
from filelock import FileLock

from assets.artifacts import Artifact
from daer_core.errors import DaerError, format_error
from pipelines.store.artifacts import (
    REPORTS,
    SINGLE_RUN,
    Fingerprint,
    Manifest,
    StepKey,
    read_value,
)
from pipelines.workspace.base import Workspace
from pipelines.workspace.freshness import INPUT

if TYPE_CHECKING:
    from daer_core.nn.devices import DeviceCache

ROW_COUNT, COLUMN_SCHEMA = "dagster/row_count", "dagster/column_schema"
# In a failure's metadata, marks one that the same input would cause again.
PERMANENT = "permanent"
_LAZY = "LazyTensors"
_SUFFIXES = {"pd.DataFrame": ".parquet", "Tensors": ".safetensors", _LAZY: ".safetensors"}
# A figure is stored in Dagster's history each time that it is drawn, so it is kept small.
_MAX_FIGURE_SIZE, _FIGURE_QUALITY = (1000, 1000), 70


@dataclass
class PendingResult:
    """A step's computed artifact, which is not stored yet, with the step's lock."""

    key: StepKey
    artifact: Artifact
    fingerprint: Fingerprint
    lock: FileLock


@contextmanager
def convert_errors() -> Iterator[None]:
    """An error that the user can correct fails its step with its message alone."""
    try:
        yield
    except (DaerError, OSError) as error:
        raise dg.Failure(format_error(error), allow_retries=False) from None


class StoreIOManager(dg.IOManager):
    """Loads artifacts lazily, so that a step which reuses its result reads none of its inputs.

    Attributes:
        trace: The digest of each file that the current step has read, as fingerprint parts.
        device_cache: Where tensors go, while a step that uses the device computes.
        pending: The result that `handle_output` is to store.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.trace: Fingerprint = {}
        self.device_cache: DeviceCache | None = None
        self.pending: PendingResult | None = None

    def load_input(self, context: dg.InputContext) -> Any:
        with convert_errors():
            return self.load_asset(*context.asset_key.path)

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        pending, self.pending = self.pending, None
        if pending is None or pending.artifact is not obj:
            return
        try:
            with convert_errors():
                manifest = self._store_artifact(pending)
        finally:
            pending.lock.release()
        # Dagster keeps every output until the run ends, and later steps read the store.
        vars(obj).clear()
        context.add_output_metadata(
            describe_results(self._workspace, {pending.key: manifest}, True)
        )

    def load_asset(self, task: str, stage: str) -> Any:
        """Return the artifact of an asset, or for an asset with several runs, each by its name.

        The value of a stage that the task lacks is None.
        """
        keys = [key for key in self._workspace.steps if (key.task, key.stage) == (task, stage)]
        runs = {key.run: self.load_artifact(key) for key in keys}
        return runs.get(SINGLE_RUN, runs or None)

    def load_artifact(self, key: StepKey) -> Artifact:
        manifest = self._workspace.store.read_manifest(key)
        if manifest is None:
            raise DaerError(f"{key.asset_name} is not made yet; materialize it first")
        output_type = self._workspace.steps[key].policy.output_type
        names = _get_file_names(output_type)
        lazy_names = {field.name for field in fields(output_type) if field.type == _LAZY}

        def load_field(artifact: Artifact, name: str) -> object:
            if name not in names:
                raise AttributeError(name)
            vars(artifact)[name] = self._load_file(key, manifest, names[name], name in lazy_names)
            return vars(artifact)[name]

        members: dict[str, Callable[..., object]] = {"__getattr__": load_field}
        # Dagster may print a value, which must not load it.
        members["__repr__"] = lambda _: f"<{output_type.__name__} of {key}>"
        artifact: Artifact = object.__new__(type(output_type.__name__, (output_type,), members))
        return artifact

    def _load_file(self, key: StepKey, manifest: Manifest, name: str, is_lazy: bool) -> object:
        path = self._workspace.store.get_directory(key) / name
        digest = self.trace[f"{INPUT}{key}/{name}"] = manifest.files.get(name, "")
        if not digest:
            return None
        self._verify_digest(path, digest)
        value = read_value(path, is_lazy)
        self._verify_digest(path, digest)
        if self.device_cache and path.suffix == ".safetensors" and not is_lazy:
            return self.device_cache.get_or_transfer(digest, value)
        return value

    def _verify_digest(self, path: Path, digest: str) -> None:
        if self._workspace.digests.hash_file(path) != digest:
            raise DaerError(f"{path} changed during the run; run again")

    def _store_artifact(self, pending: PendingResult) -> Manifest:
        artifact, key, store = pending.artifact, pending.key, self._workspace.store
        values = {name: vars(artifact)[f] for f, name in _get_file_names(type(artifact)).items()}
        contents = {name: value for name, value in values.items() if value is not None}
        contents |= contents.pop("files.json", {})
        tables = [value for name, value in contents.items() if name.endswith(".parquet")]
        contents |= {REPORTS + path: content for path, content in artifact.reports.items()}
        metadata = {**artifact.metadata, **(_describe_table(tables[0]) if tables else {})}
        manifest = store.commit(key, pending.fingerprint, contents, metadata, artifact.checks)
        # One bad batch must not withhold the others' answers.
        if not manifest.failed_checks or self._workspace.steps[key].reads_inbox:
            store.publish(key, manifest)
        return manifest


def describe_results(
    workspace: Workspace, manifests: Mapping[StepKey, Manifest], with_figures: bool
) -> dict[str, Any]:
    """Return Dagster's metadata for one step's result, or for all the runs of an asset."""
    (key, manifest), *others = manifests.items()
    directory = workspace.store.get_directory(key)
    metadata = dict(manifest.metadata)
    if others:
        from daer_core.formats.writers import format_markdown_table

        names = [name for name in metadata if name not in (ROW_COUNT, COLUMN_SCHEMA, "preview")]
        rows = [[k.run, *map(m.metadata.get, names)] for k, m in manifests.items()]
        metadata = {name: value for name, value in metadata.items() if name not in names}
        metadata["runs"], directory = format_markdown_table(["run", *names], rows), directory.parent
        if ROW_COUNT in metadata:
            metadata[ROW_COUNT] = sum(other.metadata[ROW_COUNT] for other in manifests.values())
    elif key.run != SINGLE_RUN:
        metadata.pop("preview", None)
    if schema := metadata.get(COLUMN_SCHEMA):
        metadata[COLUMN_SCHEMA] = dg.TableSchema([dg.TableColumn(*column) for column in schema])
    figures = [name for name in manifest.files if name.endswith(".png")] if with_figures else []
    metadata |= _embed_figures(directory / name for name in figures)
    return {
        name: dg.MetadataValue.md(value) if isinstance(value, str) and "\n" in value else value
        for name, value in metadata.items()
    } | {"path": dg.MetadataValue.path(directory)}


def _get_file_names(output_type: type[Artifact]) -> dict[str, str]:
    return {
        field.name: field.name + _SUFFIXES.get(str(field.type).removesuffix(" | None"), ".json")
        for field in fields(output_type)
        if not field.kw_only
    }


def _describe_table(table: Any) -> dict[str, object]:
    from daer_core.formats.writers import format_preview

    return {
        ROW_COUNT: len(table),
        COLUMN_SCHEMA: [[name, str(dtype)] for name, dtype in table.dtypes.items()],
        "preview": format_preview(table.loc[:, table.dtypes != "object"]),
    }


def _embed_figures(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        from PIL import Image

        with Image.open(path) as image:
            image.thumbnail(_MAX_FIGURE_SIZE)
            image.save(content := io.BytesIO(), "WEBP", quality=_FIGURE_QUALITY)
        encoded = base64.b64encode(content.getvalue()).decode()
        yield path.stem, f"![figure](data:image/webp;base64,{encoded})\n"
