"""Access to a workspace's parameters and stored results, for benchmarks and tests."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from assets.artifacts import Responses
from assets.counterfactual import select_priors
from pipelines.execution.runtime import Runtime
from pipelines.workspace.base import Workspace

if TYPE_CHECKING:
    from daer_core.evidence import Lesson
    from daer_core.nn.devices import Tensors
    from daer_core.task.base import Task

CHECKOUT = Path(__file__).parent.parent


def set_params(root: Path, changes: dict[str, Any]) -> None:
    """Keys are dotted paths; those that start with a task's name are under `tasks`."""
    path = root / "params.yaml"
    params = yaml.safe_load(path.read_text())
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = params["tasks"] if parents and parents[0] in params["tasks"] else params
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    path.write_text(yaml.safe_dump(params, sort_keys=False))


def keep_tasks(root: Path, *tasks: str) -> None:
    """Remove all but these `tasks` from the parameters of the workspace `root`."""
    declared = yaml.safe_load((root / "params.yaml").read_text())["tasks"]
    set_params(root, {"tasks": {name: declared[name] for name in tasks}})


@dataclass(frozen=True)
class StoredTask:
    """One task's stored results in an up-to-date workspace."""

    root: Path
    name: str

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(Workspace(self.root))

    @property
    def task(self) -> "Task[Any]":
        return self.runtime.load_task(self.name)

    def load_asset(self, stage: str) -> Any:
        return self.runtime.load_asset(self.name, stage)

    def load_lesson(self) -> "Lesson":
        """Return the study as the counterfactual method reads it."""
        features = map(self.load_asset, ("features", "closer_features"))
        evidence = self.load_asset("dataset").to_evidence(*features)
        responses: Responses = self.load_asset("responses")
        return responses.to_lesson(evidence, *map(self.load_asset, ("study_seeds", "exact_errors")))

    def load_priors(self, fold: int) -> "dict[int, Tensors]":
        return select_priors(self.load_asset("beliefs"), fold)


@dataclass(frozen=True)
class Usage:
    """What a process took, with its children. `gigabytes` is the peak resident memory."""

    seconds: float
    cpu_seconds: float
    gigabytes: float


def time_python(root: Path, *arguments: object, checkout: Path = CHECKOUT) -> Usage:
    """Run Python with `arguments` in the directory `root`, with the daer of `checkout`."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(map(str, arguments))} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Usage(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss * 1024 / 1e9)


def time_command(root: Path, *arguments: object, checkout: Path = CHECKOUT) -> Usage:
    """Like `time_python`, for a `daer` command."""
    return time_python(root, "-m", "pipelines.cli", *arguments, checkout=checkout)
