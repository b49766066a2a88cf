"""Open readers' files as people save them: gzipped, in any letter case, with a byte-order mark or CRLF."""

import contextlib
import gzip
import io
import os
import re
import tempfile
from collections.abc import Callable, Mapping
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


def clean_text(content: bytes, keep_blank_lines: bool) -> bytes:
    """Text as UTF-8 with plain line ends. Binary content is returned as it is."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        with contextlib.suppress(UnicodeError):
            content = content.decode("utf-16").encode()
    if b"\0" in content or b"\nformat binary" in content[:50] or b'encoding="raw"' in content:
        return content
    text = content.removeprefix(b"\xef\xbb\xbf").decode(errors="replace")
    text = re.sub(r"[ \t]+$", "", text.replace("\r\n", "\n").replace("\r", "\n"), flags=re.MULTILINE).strip("\n")
    return (text if keep_blank_lines else re.sub(r"\n\n+", "\n", text)).encode() + b"\n"


def read_file(name: FileName, readers: Mapping[str, Callable[[Path], Loaded]]) -> Loaded:
    """Hand a clean copy to the reader for its extension. Any failure names the file and the cause."""
    path = Path(name).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    chatter = io.StringIO()
    try:
        content = path.read_bytes()
        if suffix not in readers:
            raise ValueError(f"the name must end in one of {', '.join(readers)}, with or without .gz")
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if not content.strip():
            raise ValueError("the file is empty")
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(chatter),
            contextlib.redirect_stderr(chatter),
        ):
            copy = Path(folder, "input" + suffix)
            copy.write_bytes(clean_text(content, keep_blank_lines=suffix.endswith("xyz")))
            loaded = readers[suffix](copy)
        if re.search("(?i)skip|cannot", chatter.getvalue()):  # meshio only prints when it drops cells
            raise ValueError(" ".join(chatter.getvalue().split()))
        return loaded
    except OSError as error:
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ValueError
        raise kind(f"Cannot read {path}: {error.strerror or error}") from error
    except (Exception, SystemExit) as error:  # the readers raise all sorts, and some exit
        cause = (
            str(error) if type(error) is ValueError else f"not a valid {suffix} file ({type(error).__name__}: {error})"
        )
        cause = re.sub(r"\S*input\.\w+:", "line ", cause)  # the copy's name would only confuse
        raise ValueError(f"Cannot read {path}: {cause}") from error
