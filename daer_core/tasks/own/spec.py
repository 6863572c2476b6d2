"""What daer knows of a user's task without running its file."""

from collections.abc import Mapping
from typing import Any

from daer_core.data.sources import Folder, Script
from daer_core.params import Count, MlpConfig, RejectorParams, TaskParams
from daer_core.task.spec import TaskSpec


class OwnParams(TaskParams):
    file: str
    folder: str
    # Further files or directories that the task's results depend on.
    files: tuple[str, ...] = ()
    # How many seeds to draw for each photo, where they cannot be listed.
    samples: Count
    rejector: RejectorParams
    belief: MlpConfig

    @property
    def origin(self) -> str:
        return "the user's task model; rejectors trained here from scratch"


def create_own_spec(name: str, values: Mapping[str, Any]) -> TaskSpec:
    """Return the entry of the task `name` from its unvalidated `values`, without running its file.

    The file may use any default of `Task`, so the entry declares all that those read.
    """
    directory = Folder(name, default=str(values["folder"]))
    return TaskSpec(
        name=name,
        params_type=OwnParams,
        factory=Script(str(values["file"]), "Task"),
        dataset=directory,
        crowd=directory,
        response_reads_seeds=True,
        prior_reads_response=True,
    )
