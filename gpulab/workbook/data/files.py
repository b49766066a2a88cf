"""Open readers' files as people save them: gzipped, in any letter case, with a byte-order mark or CRLF."""

import contextlib
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")
FileName = str | os.PathLike[str]


def data_folder() -> Path:
    """Where real data sets are read from: `GPULAB_DATA`, or the cache that `gpulab data fetch` fills."""
    import pooch

    if not (folder := os.environ.get("GPULAB_DATA")):
        return Path(pooch.os_cache("gpulab"))
    return Path(folder).expanduser()


def decode(content: bytes) -> str:
    """Text with plain line ends. It is UTF-8 unless a byte-order mark says UTF-16, and a stray byte is replaced."""
    import webencodings

    text, _ = webencodings.decode(content, "utf-8", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def temporary_copy(content: bytes, suffix: str) -> Iterator[Path]:
    """For the libraries that read only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input" + suffix)
        copy.write_bytes(content)
        yield copy


@contextlib.contextmanager
def unzipped(path: Path, suffix: str) -> Iterator[Path]:
    """The file itself, or a copy of what it holds if it is gzipped. Browsers unzip a file and keep its name."""
    with path.open("rb") as file:
        start = file.read(2)
    if start != b"\x1f\x8b":
        yield path
        return
    with temporary_copy(b"", suffix) as copy:
        try:
            with gzip.open(path) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"its gzip stream is damaged or cut short: {error}") from error
        yield copy


def is_blank(path: Path) -> bool:
    with path.open("rb") as file:
        return not any(decode(chunk).strip() for chunk in iter(lambda: file.read(65536), b""))


def format_of(path: Path, formats: Collection[str]) -> str:
    """A format is an extension, such as `.xyz`, or else a word in the name, such as `POSCAR`."""
    name = path.name.lower().removesuffix(".gz")
    extensions = [key for key in formats if key.startswith(".")]
    words = [key for key in formats if not key.startswith(".")]
    matches = [key for key in extensions if name.endswith(key)] + [key for key in words if key.lower() in name]
    if not matches:
        or_words = f", or contain {' or '.join(words)}" if words else ""
        raise ValueError(f"the name must end in one of {', '.join(extensions)}, with or without .gz{or_words}")
    return matches[0]


def cause_of(error: BaseException, kind: str) -> str:
    """Our own refusals are plain ValueErrors. A library's error may have any type, and no message."""
    message = re.sub(r"\S*input\.\w+:", "line ", str(error))  # the copy's name would only confuse
    if type(error) is ValueError and message:
        return message
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    detail = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return f"not a valid {kind} file ({detail})"


def read_file(name: FileName, readers: Mapping[str, Callable[[Path], Loaded]], binary: Collection[str] = ()) -> Loaded:
    """Call the reader for the file's format. Any failure names the file and the cause.

    A reader gets a copy in plain UTF-8, named `input` and its key, with every line kept but the blank ones at the end.
    One whose key is in `binary` gets the bytes as they were saved, often in the user's own file: it must not write.
    """
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file in {path.parent.resolve()}")
    kind = "mesh or structure"
    try:
        if path.is_dir():
            raise ValueError("it is a folder")
        kind = format_of(path, readers)
        with unzipped(path, kind) as saved:
            if is_blank(saved):
                raise ValueError("the file is empty")
            if kind in binary:
                return readers[kind](saved)
            text = decode(saved.read_bytes()).rstrip()
        with temporary_copy(text.encode() + b"\n", kind) as copy:
            return readers[kind](copy)
    except (ImportError, MemoryError):  # no fault of the file
        raise
    except (Exception, SystemExit) as error:  # the libraries raise all sorts, and some exit
        raise ValueError(f"Cannot read {path}: {cause_of(error, kind)}") from error
