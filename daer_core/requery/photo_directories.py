"""Photo directories: from a name or URL in a batch to a file, and back to a URL."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

from daer_core.data.hashing import compute_file_digest
from daer_core.errors import DaerError
from daer_core.formats.urls import OBJECT_STORE_SCHEMES, extract_path

PHOTO_SUFFIXES = {".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".avif"}
# Label Studio puts eight hex digits before the name of a photo uploaded in the browser.
_UPLOAD_PATH = re.compile(r"/data/upload/\d+/(?:[0-9a-f]{8}-)?(.+)")
# Bounds the files that are hashed to tell copies of one photo from different photos.
_MAX_COMPARED_FILES = 20


class PhotoNotFoundError(Exception):
    """The cause, worded to follow the photo's name."""


@dataclass(frozen=True)
class PhotoDirectory:
    name: str
    root: Path
    url: str


@dataclass(frozen=True)
class Photo:
    directory: PhotoDirectory
    path: str

    @property
    def file(self) -> Path:
        return self.directory.root / self.path

    @property
    def url(self) -> str:
        is_object_key = self.directory.url.startswith(OBJECT_STORE_SCHEMES)
        return self.directory.url + (self.path if is_object_key else quote(self.path))


class PhotoDirectories:
    """No name leads to a file outside these directories, even through a symbolic link."""

    def __init__(
        self, directories: Sequence[PhotoDirectory], base_directories: Sequence[Path]
    ) -> None:
        """A relative path is tried from each of `base_directories`, then of `directories`."""
        self._directories = [PhotoDirectory(d.name, d.root.resolve(), d.url) for d in directories]
        self._base_directories = [
            *base_directories,
            *(directory.root for directory in self._directories),
        ]

    def get_directory(self, name: str) -> PhotoDirectory:
        return next(directory for directory in self._directories if directory.name == name)

    def find_by_path(self, reference: str) -> Photo | None:
        """Return the photo whose path or URL is exactly `reference`, if there is one."""
        path = extract_path(reference)
        candidates = (
            [base / path for base in self._base_directories]
            if path == reference.replace("\\", "/")
            else []
        )
        for directory in self._directories:
            prefix = f"{directory.name}/" if candidates else extract_path(directory.url)
            if path.startswith(prefix):
                candidates.append(directory.root / path.removeprefix(prefix))
        for candidate in candidates:
            try:
                file = Path(os.path.realpath(candidate))
                if file.is_file():
                    return self._locate_file(file)
            except (OSError, ValueError):  # too long for a name, or with a null in it
                continue
        return None

    def find_by_name(self, reference: str) -> Photo:
        """Return the one photo with the longest path suffix of `reference`, in any letter case."""
        uploaded = _UPLOAD_PATH.search(path := extract_path(reference))
        parts = _normalize_file_name(unquote(uploaded[1]) if uploaded else path).split("/")
        matches = (self._by_upload_name if uploaded else self._by_name).get(parts[-1], [])
        is_url = path != reference.replace("\\", "/") or re.match(r"([A-Za-z]:)?/", path)
        for count in range(2, len(parts) + 1):
            longer_matches = [
                p
                for p in matches
                if _normalize_file_name(str(p.file)).split("/")[-count:] == parts[-count:]
            ]
            # A URL or another machine's path starts with directories that are not ours.
            if is_url and not longer_matches:
                break
            matches = longer_matches
        if not matches:
            names = ", ".join(directory.name for directory in self._directories)
            raise PhotoNotFoundError(f"is in none of the photo directories ({names})")
        try:
            distinct = {
                compute_file_digest(photo.file): photo for photo in matches[:_MAX_COMPARED_FILES]
            }
        except OSError as error:
            raise DaerError(
                f"{error.filename}: the photo cannot be read: {error.strerror}"
            ) from None
        if len(distinct) > 1:
            first, second, *_ = (f"{p.directory.name}/{p.path}" for p in distinct.values())
            raise PhotoNotFoundError(f"is ambiguous: it could be {first} or {second}")
        return matches[0]

    def _locate_file(self, file: Path) -> Photo:
        containing = [
            directory for directory in self._directories if file.is_relative_to(directory.root)
        ]
        if not containing:
            raise PhotoNotFoundError(
                "is outside the photo directories; add its directory to `photos`"
            )
        nearest = max(containing, key=lambda directory: len(directory.root.parts))
        return Photo(nearest, file.relative_to(nearest.root).as_posix())

    @cached_property
    def _by_name(self) -> dict[str, list[Photo]]:
        index: dict[str, list[Photo]] = {}
        for directory in self._directories:
            for parent, _, names in sorted(os.walk(directory.root)):
                for name in sorted(names):
                    file = Path(parent, name)
                    if file.suffix.lower() in PHOTO_SUFFIXES and not file.is_symlink():
                        photo = Photo(directory, file.relative_to(directory.root).as_posix())
                        for key in (file.name, file.stem):
                            index.setdefault(_normalize_file_name(key), []).append(photo)
        return index

    @cached_property
    def _by_upload_name(self) -> dict[str, list[Photo]]:
        """Django, which stores Label Studio's uploads, rewrites the characters of a file name."""
        index: dict[str, list[Photo]] = {}
        for name, photos in self._by_name.items():
            spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            stored = {re.sub(r"[^-\w.]", "", s.strip().replace(" ", "_")) for s in spellings}
            for key in {name, *stored}:
                index.setdefault(key, []).extend(photos)
        return index


def _normalize_file_name(name: str) -> str:
    """macOS stores an accented letter as two code points."""
    return unicodedata.normalize("NFC", name.casefold())
