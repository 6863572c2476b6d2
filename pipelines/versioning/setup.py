"""Setting up git and DVC, and keeping their files in step with the parameters."""

import os
import re
import subprocess
import sys
from pathlib import Path

from daer_core.errors import DaerError
from pipelines.store.files import write_atomically
from pipelines.store.records import get_replica_path
from pipelines.versioning.dvc_file import update_dvc_file
from pipelines.workspace.base import LOCAL, PARAMS, SOURCES, Workspace

# DVC refuses an output that git tracks, and ignores each one only once it has run its stage.
_IGNORED = (
    *(f"/{LOCAL}/", f"/{SOURCES}", "/artifacts/", "/inbox/", "/records/"),
    *("/reports/*", "!/reports/metrics.json"),
)


def create_environment(**variables: str) -> dict[str, str]:
    """Return the environment for a child process, with this installation first on its path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return os.environ | {"PATH": path} | variables


def run_dvc(root: Path, *arguments: str) -> None:
    # `dvc init` runs before the workspace's configuration can turn analytics off.
    environment = create_environment(DVC_NO_ANALYTICS="1")
    command = [sys.executable, "-m", "dvc", *arguments]
    if subprocess.run(command, cwd=root, env=environment, check=False).returncode:
        raise DaerError(f"`dvc {' '.join(arguments)}` failed in {root}")


def initialize_repositories(root: Path, remote: str | None) -> None:
    """Start git and DVC in `root` if they are missing, and make `remote` DVC's default."""
    if not (root / ".dvc").is_dir():
        command = ["git", "-C", str(root), "check-ignore", "-q", PARAMS]
        # 1 means inside a repository and not ignored by it.
        is_tracked = subprocess.run(command, capture_output=True, check=False).returncode == 1
        if not is_tracked:
            subprocess.run(["git", "init", "-q", str(root)], check=True, capture_output=True)
        run_dvc(root, "init", "-q", *([] if (root / ".git").exists() else ["--subdir"]))
        with (root / ".dvc" / "config").open("a", encoding="utf-8") as config:
            config.write("[core]\n    analytics = false\n    check_update = false\n")
    if remote:
        run_dvc(root, "remote", "add", "-q", "--default", "storage", remote)


def prepare_workspace(workspace: Workspace) -> None:
    """Migrate the records, and then make dvc.yaml and .gitignore follow the parameters."""
    for key, step in workspace.steps.items():
        if step.reads_inbox:
            workspace.get_records(key.task)
            # DVC insists on every declared output, even a directory with nothing in it yet.
            directories = [f"reports/{p}" for p in step.policy.reports if not Path(p).suffix]
            for directory in (*directories, get_replica_path(key.task)):
                (workspace.root / directory).mkdir(parents=True, exist_ok=True)
    update_dvc_file(workspace)
    if (workspace.root / ".dvc").is_dir():
        _update_gitignore(workspace)


def _update_gitignore(workspace: Workspace) -> None:
    """Keep photos and outputs out of git. A pattern that the user has commented out stays so."""
    path, settings = workspace.root / ".gitignore", workspace.params.settings
    names = [*settings.photos, *[settings.inbox] * ("://" not in settings.inbox)]
    directories = [workspace.root / Path(name).expanduser() for name in names]
    sources = {s for step in workspace.steps.values() for s in workspace.list_sources(step)}
    directories += filter(None, map(workspace.find_source, sources))
    patterns = list(_IGNORED)
    for directory in sorted(directories):
        if workspace.root in directory.parents and ".." not in directory.parts:
            relative = directory.relative_to(workspace.root).as_posix()
            escaped = re.sub(r"[\\*?[ ]", r"\\\g<0>", relative)
            patterns.append(f"/{escaped}" if directory.is_file() else f"/{escaped}/")

    content = path.read_bytes() if path.exists() else b""
    present = {line.lstrip(b"# ") for line in content.splitlines()}
    if missing := [line for line in dict.fromkeys(patterns) if line.encode() not in present]:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        write_atomically(path, content + separator + "".join(f"{p}\n" for p in missing).encode())
