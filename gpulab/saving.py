"""Write a file in one step, so that an interrupted command leaves it whole and two commands cannot mix."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(path: Path, content: bytes) -> Iterator[Path]:
    """The draft lies in a new folder, so that its name cannot be that of anyone's file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gpulab-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(content)
        yield draft


def replace_file(path: Path, content: bytes) -> None:
    with draft_of(path, content) as draft:
        draft.replace(path)


def create_file(path: Path, content: bytes) -> bool:
    """Returns False, and changes nothing, if the name is taken. Of several who try at once, one succeeds."""
    with draft_of(path, content) as draft:
        try:
            os.link(draft, path)  # unlike a rename, this never replaces a file
        except OSError:  # the name is taken, or the file system has no hard links
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
            draft.replace(path)
    return True
