"""A workspace: its parameters, its store, and where this machine keeps the data sets."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import dagster as dg

from assets.graph import define_assets
from assets.params import Params, read_params, read_yaml
from assets.scope import INBOX
from daer_core.data.sources import File, Folder, Script, Source
from daer_core.errors import DaerError
from pipelines.store.artifacts import StepKey, Store
from pipelines.store.files import DigestCache, write_atomically
from pipelines.store.records import RecordLog
from pipelines.workspace.code import CodeIndex
from pipelines.workspace.script_files import ScriptContext, hash_script
from pipelines.workspace.steps import Step, derive_steps

PARAMS = "params.yaml"
# Both belong to one machine, and stay out of git.
SOURCES = "sources.local.yaml"
LOCAL = ".daer"
_DIGESTS = f"{LOCAL}/digests.json"


def _find_origin(root: Path) -> Path:
    """Return `root`, or the workspace that it is a temporary copy of, for `dvc exp run --temp`.

    Such a copy lacks what git ignores. DVC makes it under .dvc/, and names the original DVC_ROOT.
    """
    origin = Path(os.environ.get("DVC_ROOT", root)).resolve()
    return origin if root.is_relative_to(origin / ".dvc") else root


class Workspace:
    """Digests of the user's files are kept for the object's life, until `forget_digests`."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        if not (self.root / PARAMS).is_file():
            raise DaerError(f"{self.root} has no {PARAMS}; make a workspace with `daer init`")
        self.params: Params = read_params(self.root / PARAMS)
        self.local, self.locks = self.root / LOCAL, self.root / LOCAL / "locks"
        self._origin = _find_origin(self.root)
        if self._origin != self.root and not (self.root / _DIGESTS).exists():
            # Or each experiment would read all photos again.
            with suppress(FileNotFoundError):
                write_atomically(self.root / _DIGESTS, (self._origin / _DIGESTS).read_bytes())
        self.digests = DigestCache(self.root / _DIGESTS)
        self.code = CodeIndex(self.local, self.digests)
        self.store = Store(self.root, self.digests, self.locks)
        self._records = {
            task: RecordLog(self.root, task, self.digests, self.locks)
            for task in self.params.scopes
        }
        self._sources: dict[Folder, Source] = {}
        self._files: dict[File, dict[str, str]] = {}

    @cached_property
    def assets(self) -> list[dg.AssetsDefinition]:
        return define_assets(self.params)

    @cached_property
    def steps(self) -> dict[StepKey, Step]:
        """Every step, each after the steps that it reads."""
        return derive_steps(self.assets)

    def get_records(self, task: str) -> RecordLog:
        return self._records[task].refresh()

    def select_steps(self, stages: Sequence[str] = ()) -> list[StepKey]:
        """Return the steps of the tasks or `stages`, by default all, and of what they read."""
        selected: set[StepKey] = set() if stages else set(self.steps)
        for stage in stages:
            name = stage.replace("-", "/")
            named = {
                k.asset_name for k in self.steps if name in (k.task, k.stage, k.asset_name, str(k))
            }
            if not named:
                known = ", ".join(dict.fromkeys(key.asset_name for key in self.steps))
                raise DaerError(f"there is no stage {stage!r}; the stages are {known}")
            selected |= {key for key in self.steps if key.asset_name in named}
        return self.add_upstream(selected)

    def add_upstream(self, keys: Iterable[StepKey]) -> list[StepKey]:
        selected = set(keys)
        for key in reversed(self.steps):
            if key in selected:
                selected.update(self.steps[key].upstream)
        return [key for key in self.steps if key in selected]

    def select_available(self) -> list[StepKey]:
        """Return the steps whose data and files this machine has."""
        keys: list[StepKey] = []
        for key, step in self.steps.items():
            paths = [self.find_source(source) for source in self.list_sources(step)]
            paths += [self.root / file.path for file in step.policy.files]
            if all(path and path.exists() for path in paths) and set(step.upstream) <= set(keys):
                keys.append(key)
        return keys

    def list_sources(self, step: Step) -> list[Folder]:
        """Return the user's directories that `step` reads, without the inbox."""
        names = (name for name in step.sources if name != INBOX)
        return [self.params.scopes[step.key.task].sources[name] for name in names]

    def find_source(self, source: Folder) -> Path | None:
        path = self._origin / SOURCES
        location = (read_yaml(path) if path.exists() else {}).get(source.name, source.default)
        return None if location is None else self._origin / Path(str(location)).expanduser()

    def locate_source(self, task: str, source: Folder) -> Path:
        if self.params.scopes[task].is_simulated(source):
            return self.store.get_directory(StepKey(task, "demo_data")) / source.name
        if location := self.find_source(source):
            return location
        owner, _, kind = source.name.rpartition("_")
        option = f"--{kind} {owner}=FILE" if owner else f"--{kind} DIR"
        raise DaerError(
            f"{self._origin / SOURCES} does not say where {source.name} is; "
            f"run `daer init . {option}` in the workspace"
        )

    def read_source(self, task: str, source: Folder) -> Source:
        """Return the directory or checkpoint `source` of `task`, with its files' digests."""
        root = self.locate_source(task, source)
        if self.params.scopes[task].is_simulated(source):
            manifest, prefix = (
                self.store.read_manifest(StepKey(task, "demo_data")),
                f"{source.name}/",
            )
            files = manifest.files.items() if manifest else ()
            return Source(
                root, {n.removeprefix(prefix): d for n, d in files if n.startswith(prefix)}
            )
        if source not in self._sources:
            digest = self.digests.hash_file(root)
            digests = self.digests.hash_directory(root.parent if digest else root, source.patterns)
            self._sources[source] = Source(root, digests | ({"": digest} if digest else {}))
        return self._sources[source]

    def hash_user_file(self, file: File) -> dict[str, str]:
        """Return digests by name: of `file`, and for a script of the files that it uses too."""
        if file not in self._files:
            path = self.root / file.path
            if not (digest := self.digests.hash_file(path)):
                raise DaerError(f"{path}: there is no such file, though {PARAMS} names it")
            self._files[file] = {path.name: digest}
            if isinstance(file, Script):
                sources = (
                    s for scope in self.params.scopes.values() for s in scope.sources.values()
                )
                directories = [*filter(None, map(self.find_source, sources))]
                context = ScriptContext(self.root, self.params, directories, self.digests)
                self._files[file] = hash_script(context, path)
        return self._files[file]

    def forget_digests(self, sources: Iterable[Folder], files: Iterable[File]) -> None:
        for source in sources:
            self._sources.pop(source, None)
        for file in files:
            self._files.pop(file, None)

    def save_caches(self) -> None:
        self.digests.save()
        self.code.save()
