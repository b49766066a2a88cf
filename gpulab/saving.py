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
def writing(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` if the block ends without an error. A link stays a link.

    Without `replace`, a name that is taken raises FileExistsError. Of several who try at once, one succeeds.
    """
    target = path.resolve() if replace else path
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gpulab-", dir=target.parent) as folder:
        draft = Path(folder, path.name)  # in a new folder, so no one's file has the name
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if not replace:
            with contextlib.suppress(OSError):  # the name is taken, or the file system has no hard links
                os.link(draft, target)  # unlike a rename, this never replaces a file
                return
            target.touch(exist_ok=False)
        draft.replace(target)


def create_file(path: Path, content: bytes) -> bool:
    """Returns False, and changes nothing, if the name is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)  # a file in the folder's place is an error, and not a taken name
    with contextlib.suppress(FileExistsError):
        with writing(path, replace=False) as draft:
            draft.write_bytes(content)
        return True
    return False
