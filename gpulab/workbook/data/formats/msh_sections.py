"""The sections of an MSH file, and the numbers in them, which come in the same order as text and in binary."""

import io
import re
from functools import cached_property

import numpy as np

from gpulab.workbook.data.files import decode


class Numbers:
    """Reads one section from start to end: first any lines of text, and then its numbers."""

    def __init__(self, name: str, content: bytes, binary: bool, byte_order: str, size_bytes: int) -> None:
        self.name, self.binary = name, binary
        self.stream = io.BytesIO(content)
        self.int_type = np.dtype(f"{byte_order}i4")
        self.size_type = np.dtype(f"{byte_order}u{size_bytes}")
        self.real_type = np.dtype(f"{byte_order}f8")

    def line(self) -> str:
        while line := self.stream.readline():
            if line.strip():
                return line.decode(errors="replace").strip()
        raise ValueError(f"its ${self.name} section is cut short")

    @cached_property
    def numbers(self) -> io.BytesIO:
        """The rest of the section. Text is turned into float64, which holds any tag exactly."""
        if self.binary:
            return self.stream
        try:
            return io.BytesIO(np.fromstring(self.stream.read().strip(), sep=" ").tobytes())
        except ValueError:
            raise ValueError(f"its ${self.name} section has something other than numbers") from None

    def take(self, dtype: np.dtype, count: int) -> np.ndarray:
        dtype = dtype if self.binary else np.dtype(np.float64)
        content = self.numbers.read(int(count) * dtype.itemsize)
        if len(content) != int(count) * dtype.itemsize:
            raise ValueError(f"its ${self.name} section is cut short")
        return np.frombuffer(content, dtype)

    def finish(self) -> None:
        rest = self.numbers.read()
        if rest.strip() if self.binary else rest:
            raise ValueError(f"its ${self.name} section holds more than its counts promise")

    def ints(self, count: int) -> np.ndarray:
        return self.take(self.int_type, count).astype(np.int64)

    def sizes(self, count: int) -> np.ndarray:
        return self.take(self.size_type, count).astype(np.int64)

    def reals(self, count: int) -> np.ndarray:
        return self.take(self.real_type, count)

    def tagged_rows(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of an integer tag and `width` reals."""
        if self.binary:
            rows = self.take(np.dtype([("tag", self.int_type), ("values", self.real_type, (width,))]), count)
            return rows["tag"].astype(np.int64), rows["values"]
        rows = self.reals(count * (1 + width)).reshape(count, 1 + width)
        return rows[:, 0].astype(np.int64), rows[:, 1:]


def sections_of(content: bytes) -> tuple[float, list[Numbers]]:
    """The format's version, and the file's sections."""
    binary = re.search(rb"(?s)\$MeshFormat\s+\S+ +1 +\d+\s*?\n(.{4})", content)
    if not binary:
        content = decode(content).lstrip().encode()
    header = re.search(rb"\$MeshFormat\s+([\d.]+)\s+[01]\s+([48])\s", content)
    if not header:
        if content.startswith(b"("):
            raise ValueError("it is a Fluent mesh, and only Gmsh's MSH is supported: export it as VTU")
        if content.startswith((b"$NOD", b"$NOE")):
            raise ValueError("it has Gmsh's format 1: save it again as version 2 or 4")
        raise ValueError("it has no $MeshFormat section, so it is not Gmsh's MSH")
    version = float(header[1])
    if int(version) not in (2, 4):
        raise ValueError(f"it has Gmsh's format {header[1].decode()}: save it again as version 2 or 4")
    if version == 4 and re.search(rb"\$Nodes\s+\d+( +\d+){3}\s", content):  # some programs call 4.1 just 4
        version = 4.1
    byte_order = ">" if binary and binary[1] == b"\0\0\0\1" else "<"
    sections, position = [], 0
    opening = re.compile(rb"\$(\w+)[ \t\r]*\n")
    while start := opening.search(content, position):
        name = start[1].decode()
        end = content.find(b"$End" + start[1] if binary else b"$End", start.end())  # Gmsh forgives a misspelled end
        if end < 0:  # an unfinished last line may lack digits
            end = len(content) if binary else content.rfind(b"\n")
        sections.append(Numbers(name, content[start.end() : end], bool(binary), byte_order, int(header[2])))
        position = end + 1
    return version, sections
