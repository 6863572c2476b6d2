"""A step's fingerprint, and whether its stored result still has it.

A fingerprint has no absolute path, time or device. Its declared parts are the step's parameters,
files, code and list of inputs. Its traced parts are the files that it read when it last computed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import dagster as dg
from pydantic import BaseModel

from daer_core.data.sources import Script
from daer_core.errors import DaerError, format_truncated_list
from pipelines.store.artifacts import Fingerprint, Manifest, StepKey
from pipelines.store.files import hash_json
from pipelines.workspace.base import Workspace
from pipelines.workspace.scripts import list_script_modules
from pipelines.workspace.steps import Step

# What a part's description starts with. The last three are traced.
CODE, INPUT, SOURCE, RECORDS = "code ", "input ", "source ", "records "


def compute_declared_parts(workspace: Workspace, step: Step) -> Fingerprint:
    policy = step.policy
    # An input that is added to the graph is in no earlier trace. Simulated data is traced as a
    # source, by its content.
    inputs = {key.asset_name for key in step.upstream if not workspace.steps[key].is_source}
    parts = {"list of inputs": hash_json(sorted(inputs))}
    for path, value in policy.params.items():
        parts |= {
            f"parameter {name}": hash_json(leaf) for name, leaf in _flatten_params(path, value)
        }
    for file in policy.files:
        parts[f"file {file.path}"] = hash_json(workspace.hash_user_file(file))
    roots: list[Callable[..., object]] = [policy.function]
    if scope := workspace.params.scopes.get(step.key.task):
        roots.append(scope.spec.params_type)
        roots += [] if isinstance(scope.spec.factory, Script) else [scope.spec.factory]
    scripts = [workspace.root / file.path for file in policy.files if isinstance(file, Script)]
    # A nested function stands for the top-level function around it.
    names = tuple(f"{root.__module__}.{root.__qualname__.partition('.')[0]}" for root in roots)
    versions = tuple(digest for part, digest in parts.items() if part.startswith("file "))
    reached = workspace.code.hash_reachable(names, _list_modules(tuple(scripts), versions))
    return parts | {CODE + name: digest for name, digest in reached.items()}


@lru_cache(maxsize=64)
def _list_modules(scripts: tuple[Path, ...], _versions: tuple[str, ...]) -> list[Path]:
    """A task's steps share this. The scripts' `_versions` are only part of the cache's key."""
    return [module for script in scripts for module in list_script_modules(script).values()]


def hash_traced_part(workspace: Workspace, part: str, inputs: Mapping[StepKey, Manifest]) -> str:
    """Return today's hash of the traced `part`, given the manifests of the step's `inputs`."""
    task, _, name = part.partition(" ")[2].partition("/")
    scope = workspace.params.scopes.get(task)
    if part.startswith(INPUT):
        *key, file = name.split("/")
        manifest = inputs.get(StepKey(task, *key))
        return manifest.files.get(file, "") if manifest else ""
    if part.startswith(SOURCE) and scope and name in scope.sources:
        return hash_json(workspace.read_source(task, scope.sources[name]).digests)
    if part.startswith(RECORDS) and scope:
        return hash_json([record.name for record in workspace.get_records(task).records])
    return ""


def find_changed_parts(
    workspace: Workspace, step: Step, stored: Fingerprint, inputs: Mapping[StepKey, Manifest]
) -> list[str]:
    """Inputs count by content, so one that is recomputed to the same bytes changes nothing."""
    expected = compute_declared_parts(workspace, step)
    for part in stored:
        if part.startswith((INPUT, SOURCE, RECORDS)):
            expected[part] = hash_traced_part(workspace, part, inputs)
    return sorted({part for part, _ in stored.items() ^ expected.items()})


def get_stale_reason(
    workspace: Workspace, step: Step, manifest: Manifest, inputs: Mapping[StepKey, Manifest]
) -> str | None:
    if changed := find_changed_parts(workspace, step, manifest.fingerprint, inputs):
        return f"{format_truncated_list(changed, 3)} changed"
    if damaged := workspace.store.find_damaged_files(step.key, manifest):
        return f"{format_truncated_list(damaged, 3)} is missing or altered"
    return None


def find_stale_steps(
    workspace: Workspace,
    keys: Iterable[StepKey],
    pending: Mapping[StepKey, str] | None = None,
    known_fresh: Mapping[StepKey, Manifest] | None = None,
) -> tuple[dict[StepKey, Manifest], dict[StepKey, str]]:
    """Return the fresh steps' manifests, and why each other step is stale or may become so.

    Args:
        workspace: The workspace.
        keys: The steps to examine, in order and with all that they read.
        pending: Steps that are stale for another reason, such as a new batch.
        known_fresh: Steps that need no examination.
    """
    fresh = dict(known_fresh or {})
    stale: dict[StepKey, str] = {}
    for key in (key for key in keys if key not in fresh):
        step, manifest = workspace.steps[key], workspace.store.read_manifest(key)
        waiting = list(dict.fromkeys(other.asset_name for other in step.upstream if other in stale))
        if pending and key in pending:
            stale[key] = pending[key]
        elif manifest is None:
            stale[key] = "not made yet"
        elif waiting:
            stale[key] = f"waits for {format_truncated_list(waiting, 2)}"
        elif reason := get_stale_reason(workspace, step, manifest, fresh):
            stale[key] = reason
        elif manifest.failed_checks:
            stale[key] = f"the check {format_truncated_list(manifest.failed_checks)} failed"
        else:
            fresh[key] = manifest
    return fresh, stale


def compute_code_versions(workspace: Workspace) -> dict[dg.AssetKey, str]:
    """Return each asset's code version for Dagster, which covers its parameters too.

    Dagster marks only a stale asset's children once it is materialized, so each version also
    includes those upstream.
    """
    versions: dict[dg.AssetKey, str] = {}
    for step in workspace.steps.values():
        upstream = [versions.get(key) for key in sorted(step.asset.dependency_keys)]
        parts: Fingerprint = {}
        # A missing or invalid file fails the steps that need it, and not the others.
        with suppress(DaerError):
            parts = compute_declared_parts(workspace, step)
        versions[step.asset.key] = hash_json([versions.get(step.asset.key), upstream, parts])[:12]
    return versions


def _flatten_params(path: str, value: object) -> Iterator[tuple[str, object]]:
    value = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _flatten_params(f"{path}.{name}", part)
    elif value is not None:
        yield path, value
