"""The files that a user's script depends on: its modules, its weights, and those in `files`."""

import ast
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from assets.params import Params
from daer_core.errors import DaerError
from pipelines.store.files import DigestCache, hash_json
from pipelines.workspace.code import parse_file
from pipelines.workspace.path_literals import find_path_literals
from pipelines.workspace.scripts import list_script_modules

WEIGHT_SUFFIXES = {
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".gguf", ".msgpack"),
    *(".h5", ".hdf5", ".keras", ".pb", ".tflite", ".npy", ".npz", ".pkl", ".pickle", ".joblib"),
}
# What a model directory holds besides weights, such as a configuration or a vocabulary.
_CONFIG_SUFFIXES = {".json", ".yaml", ".yml", ".toml", ".txt", ".model", ".py"}
_DAER_PATHS = ("artifacts", "records", "reports", "inbox", ".daer", ".dvc", ".git", "dvc.lock")
_VIRTUAL_FILE_SYSTEMS = (Path("/proc"), Path("/sys"), Path("/dev"))
_UNSEARCHED_NAMES = {"__pycache__", "node_modules", "cache", "caches", "logs", "tmp"}
_VIRTUAL_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# How many literals can be joined into one path, as in `HERE / "models" / "v2" / "head.json"`.
_MAX_JOINED_LITERALS = 3
# A literal may name a large tree, such as a mount point, that must not be walked in full.
_MAX_MODEL_DEPTH = 2


@dataclass(frozen=True)
class ScriptContext:
    """The workspace around a script, with the directories of its data sets."""

    root: Path
    params: Params
    dataset_directories: list[Path]
    digests: DigestCache


def hash_script(workspace: ScriptContext, script: Path) -> dict[str, str]:
    """Return a digest for each file that `script` depends on. No name is an absolute path."""
    digests = {
        name: hash_json(ast.unparse(parse_file(file)))
        for name, file in list_script_modules(script).items()
    }
    modules = {_normalize_path(script.parent / name) for name in digests}
    files = _find_used_files(workspace, _normalize_path(script), modules)
    files.update(_list_declared_files(workspace, script))
    external_count = 0
    for file in sorted(files - modules):
        if file.is_relative_to(workspace.root):
            name = f"workspace:{file.relative_to(workspace.root).as_posix()}"
        else:
            external_count += 1
            name = f"external {external_count}:{file.name}"
        # A file that the user may not read cannot decide a result.
        with suppress(PermissionError):
            digests[name] = workspace.digests.hash_file(file) or ""
    return digests


def _find_used_files(workspace: ScriptContext, script: Path, modules: Set[Path]) -> set[Path]:
    sources = [module.read_bytes() for module in sorted(modules)]
    input_literals, output_literals = find_path_literals(*sources)
    bases = {workspace.root, *(module.parent for module in modules)}
    inputs = _resolve_literals(input_literals, bases)
    outputs = _resolve_literals(output_literals, bases | inputs)
    outputs -= inputs

    inbox = _normalize_path(workspace.root / Path(workspace.params.settings.inbox).expanduser())
    ignored = {*(workspace.root / name for name in _DAER_PATHS), *_VIRTUAL_FILE_SYSTEMS, inbox}
    # If the inbox or a data set is the script's own directory, weights can be there too.
    ignored -= set(script.parents)
    data_directories = set(_list_data_directories(workspace)) - set(script.parents)
    too_broad = {*script.parents, *workspace.root.parents, workspace.root}
    too_broad |= {Path.home(), Path(tempfile.gettempdir())}
    pruned = ignored | data_directories | outputs

    files = set(_find_weights(script.parent, pruned))
    for path in inputs - too_broad:
        if _is_under(path, ignored):
            continue
        if path.is_file():
            if path.suffix.lower() in WEIGHT_SUFFIXES or not _is_under(path, data_directories):
                files.add(path)
        elif not _is_under(path, data_directories) and _is_searchable(path):
            weights = set(_find_weights(path, pruned, _MAX_MODEL_DEPTH))
            neighbors = {file for d in {w.parent for w in weights} for file in d.iterdir()}
            files |= weights | {f for f in neighbors if f.suffix.lower() in _CONFIG_SUFFIXES}
    return files - outputs


def _resolve_literals(literals: Set[str], bases: Set[Path]) -> set[Path]:
    """The existing paths that the literals name, alone or joined to one another."""
    expanded = {os.path.expanduser(literal) for literal in literals}
    paths: set[Path] = set()
    for _ in range(_MAX_JOINED_LITERALS):
        candidates = {
            os.path.join(base, variant)
            for base in bases
            for literal in expanded
            # An f-string such as f"{HERE}/head.json" leaves a literal that starts with a slash.
            for variant in (literal, literal.lstrip("/"))
        }
        bases = {_normalize_path(Path(path)) for path in filter(os.path.exists, candidates)} - paths
        paths |= bases
    return paths


def _find_weights(
    directory: Path, pruned: Set[Path], max_depth: float = math.inf
) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        depth = len(Path(parent).parts) - len(directory.parts)
        subdirectories[:] = [
            name
            for name in subdirectories
            if depth < max_depth
            and not name.startswith(".")
            and Path(parent, name) not in pruned
            and _is_searchable(Path(parent, name))
        ]
        for name in names:
            if name.lower().endswith(tuple(WEIGHT_SUFFIXES)) and not name.startswith("."):
                yield Path(parent, name)


def _is_searchable(directory: Path) -> bool:
    markers = (directory / name for name in _VIRTUAL_ENVIRONMENT_MARKERS)
    return directory.name not in _UNSEARCHED_NAMES and not any(map(os.path.exists, markers))


def _list_data_directories(workspace: ScriptContext) -> Iterator[Path]:
    """Data sets have their own fingerprints, and photo directories grow with each batch."""
    for name in workspace.params.settings.photos:
        yield _normalize_path(workspace.root / Path(name).expanduser())
    yield from map(_normalize_path, workspace.dataset_directories)


def _list_declared_files(workspace: ScriptContext, script: Path) -> Iterator[Path]:
    sections = [
        section.model_dump(include={"file", "files"})
        for scope in workspace.params.scopes.values()
        for section in (scope.params, *scope.params.methods.values())
    ]
    for section in sections:
        if not section.get("file") or workspace.root / section["file"] != script:
            continue
        for name in section["files"]:
            path = _normalize_path(workspace.root / Path(name).expanduser())
            if not path.exists():
                raise DaerError(f"{path}: there is no such file, though `files` names it")
            members = path.rglob("*") if path.is_dir() else [path]
            yield from (f for f in members if f.is_file() and f.parent.name != "__pycache__")


def _is_under(path: Path, directories: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, directories))


def _normalize_path(path: Path) -> Path:
    """Links are not resolved: a workspace may link to weights that are elsewhere."""
    return Path(os.path.normpath(path))
