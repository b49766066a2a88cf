"""Write a file in one step, so that an interrupted command leaves it whole and two commands cannot mix."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def checksum(path: Path) -> str | None:
    """It tells whether a file is still the one that we know. None if there is no file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Where to write a file before it is renamed. That is in a new folder, so no one's file has the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gpulab-", dir=path.parent) as folder:
        yield Path(folder, path.name)


def replace_file(path: Path, content: bytes) -> None:
    with draft_of(path) as draft:
        draft.write_bytes(content)
        draft.replace(path)


def create_file(path: Path, content: bytes) -> bool:
    """Returns False, and changes nothing, if the name is taken. Of several who try at once, one succeeds."""
    with draft_of(path) as draft:
        draft.write_bytes(content)
        try:
            os.link(draft, path)  # unlike a rename, this never replaces a file
        except OSError:  # the name is taken, or the file system has no hard links
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
            draft.replace(path)
    return True
