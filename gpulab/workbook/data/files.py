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
from typing import IO, TypeVar

Loaded = TypeVar("Loaded")
FileName = str | os.PathLike[str]
File = IO[bytes]


def data_folder() -> Path:
    """Where real data sets are read from: `GPULAB_DATA`, or the cache that `gpulab data fetch` fills."""
    import pooch

    return Path(os.environ.get("GPULAB_DATA") or pooch.os_cache("gpulab")).expanduser()


def decode(content: bytes) -> str:
    """Text with plain line ends. It is UTF-8 unless a byte-order mark says UTF-16, and a stray byte becomes U+FFFD."""
    import webencodings

    text, _ = webencodings.decode(content, "utf-8", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_of(file: File) -> str:
    """With every line but the blank ones at the end."""
    return decode(file.read()).rstrip() + "\n"


def plain_exponents(numbers: str) -> str:
    """With e for the exponents of Mathematica (3.1*^-6) and Fortran (3.1D-6)."""
    return re.sub(r"(?<=[\d.])(\*\^|[Dd])(?=[-+]?\d+(?!\S))", "e", numbers)


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[File]:
    """The file itself, or a copy of what it holds if it is gzipped. Browsers unzip a file and keep its name."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            try:
                shutil.copyfileobj(gzip.GzipFile(fileobj=file), copy)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ValueError(f"its gzip stream is damaged or cut short: {error}") from error
            copy.seek(0)
            yield copy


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


def cause_of(error: Exception, kind: str) -> str:
    """Our own refusals are plain ValueErrors. A library's error may have any type, and no message."""
    message = re.sub("^string:", "line ", str(error))  # how gemmi names a place in a text
    if type(error) is ValueError and message:
        return message
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    detail = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return f"not a valid {kind} file ({detail})"


@contextlib.contextmanager
def loaded(name: FileName, loaders: Mapping[str, Callable[[File], Loaded]]) -> Iterator[Loaded]:
    """What the loader for the file's format makes of it. A failure there, or in the `with` block, names the file."""
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file in {path.parent.resolve()}")
    kind = "mesh or structure"
    try:
        if path.is_dir():
            raise ValueError("it is a folder")
        kind = format_of(path, loaders)
        with unzipped(path) as file:
            if not any(decode(chunk).strip() for chunk in iter(lambda: file.read(65536), b"")):
                raise ValueError("the file is empty")
            file.seek(0)
            yield loaders[kind](file)
    except (ImportError, MemoryError):  # no fault of the file
        raise
    except Exception as error:  # the libraries raise all sorts
        raise ValueError(f"Cannot read {path}: {cause_of(error, kind)}") from error
