"""The user's files and directories that a task reads. Importing this module is cheap."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class File:
    """A file of the user's, by its path from the workspace."""

    path: str


@dataclass(frozen=True)
class Script(File):
    """A Python file of the user's. It arrives as an object of its one subclass of `base`."""

    base: str


@dataclass(frozen=True)
class Folder:
    """A folder of the user's, named as its option to `daer init`, and the files that count."""

    name: str
    patterns: tuple[str, ...] = ("**/*",)
    # Its path from the workspace, unless this machine keeps it elsewhere.
    default: str | None = None


@dataclass(frozen=True)
class Source:
    """A folder as this machine has it: the digest of each of its files, by relative path."""

    root: Path
    digests: Mapping[str, str]
