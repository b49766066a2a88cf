"""The tables in a PLY file, as text or in binary: one for each element, with a column for each property."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gpulab.workbook.data.files import decode
from gpulab.workbook.data.precision import fits_float32

# PLY's other names for types, such as `uint8`, are NumPy's too.
NUMPY_NAMES = {"char": "int8", "uchar": "uint8", "int": "int32", "uint": "uint32", "float": "float32"}
PARSED = np.dtype(np.float64)  # what a text file's numbers become, whatever their declared type

Lists = list[tuple[np.ndarray, np.ndarray]]  # for each length, the lists of that length and their rows


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # a list starts with its length


@dataclass
class Table:
    name: str
    rows: int
    properties: list[Property] = field(default_factory=list)
    numbers: dict[str, np.ndarray] = field(default_factory=dict)
    lists: dict[str, Lists] = field(default_factory=dict)


def declared_tables(header: list[str], byte_order: Literal["<", ">"]) -> list[Table]:
    tables: list[Table] = []
    for line in header:
        keyword, *words = line.split()
        try:
            if keyword == "element":
                tables.append(Table(words[0], int(np.uint32(words[1]))))
            elif keyword == "property":
                is_list = words[0] == "list"
                names = words[1:3] if is_list else words[:1]
                dtypes = [np.dtype(NUMPY_NAMES.get(name, name)).newbyteorder(byte_order) for name in names]
                name = " ".join(words[3:] if is_list else words[1:])
                tables[-1].properties.append(Property(name, dtypes[-1], dtypes[0] if is_list else None))
        except (IndexError, OverflowError, TypeError, ValueError):
            raise ValueError(f"its header has the faulty line {line[:80]!r}") from None
    return [table for table in tables if table.rows]


def numbers_at(body: bytes, dtype: np.dtype, places: np.ndarray) -> np.ndarray:
    starting_at_each_byte = np.ndarray(max(len(body) - dtype.itemsize + 1, 0), dtype, body, strides=(1,))
    return starting_at_each_byte[places]


def fill(table: Table, body: bytes, bounds: np.ndarray, binary: bool) -> None:
    """Read all rows at once, property by property. Row i lies between the bytes `bounds[i]` and `bounds[i + 1]`."""
    places, ends = bounds[:-1].copy(), bounds[1:]

    def advance(dtype: np.dtype, counts: np.ndarray | int) -> np.ndarray:
        starts = places.copy()
        places[:] += counts * dtype.itemsize
        if (short := (places > ends) | (places < starts)).any():
            raise ValueError(f"its {table.name} {short.argmax():,} is cut short")
        return starts

    for name, declared, length_dtype in table.properties:
        if (places == ends).all():  # some programs declare more than they write
            break
        dtype = declared if binary else PARSED
        if length_dtype is None:
            table.numbers[name] = numbers_at(body, dtype, advance(dtype, 1))
            continue
        length_dtype = length_dtype if binary else PARSED
        lengths = numbers_at(body, length_dtype, advance(length_dtype, 1)).astype(np.int64)
        starts = advance(dtype, lengths)
        table.lists[name] = []
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            values = numbers_at(body, dtype, starts[rows, None] + dtype.itemsize * np.arange(length))
            table.lists[name].append((values, rows))


def binary_bounds(table: Table, body: bytes, place: int, byte_order: str) -> Iterator[int]:
    """Where each row starts, and where the last ends. Only its lists' lengths tell how long a row is."""
    layout = [
        (dtype.itemsize, None if length_dtype is None else struct.Struct(byte_order + length_dtype.char))
        for _, dtype, length_dtype in table.properties
    ]
    yield place
    for row in range(table.rows):
        for size, length in layout:
            if length is None:
                place += size
            elif place + length.size <= len(body):
                place += length.size + size * abs(length.unpack_from(body, place)[0])
            else:
                place += length.size
        if place > len(body):
            raise ValueError(f"it is cut short at {table.name} {row:,} of {table.rows:,}")
        yield place


def fill_from_binary(tables: list[Table], body: bytes, byte_order: str) -> None:
    place = 0
    for table in tables:
        if any(length_dtype is not None for _, _, length_dtype in table.properties):
            bounds = np.fromiter(binary_bounds(table, body, place, byte_order), np.int64)
        else:
            width = sum(dtype.itemsize for _, dtype, _ in table.properties)
            if place + width * table.rows > len(body):
                raise ValueError(f"it is cut short at {table.name} {(len(body) - place) // width:,} of {table.rows:,}")
            bounds = place + width * np.arange(table.rows + 1)
        fill(table, body, bounds, binary=True)
        place = int(bounds[-1])
    if body[place:].strip():
        raise ValueError(f"it holds {len(body) - place:,} bytes more than its header promises")


def restore_types(table: Table) -> None:
    """Give a text file's numbers their declared kind, unless they do not fit it."""
    axes = [table.numbers[axis] for axis in "xyz" if axis in table.numbers]
    is_too_fine = bool(axes) and not fits_float32(np.column_stack(axes))
    for name, declared, _ in table.properties:
        if (numbers := table.numbers.get(name)) is None or (is_too_fine and name in ("x", "y", "z")):
            continue
        with np.errstate(all="ignore"):
            typed = numbers.astype(declared if declared.kind == "f" else np.int64)  # a uchar would wrap
        if np.array_equal(typed, numbers) or (declared.kind == "f" and not np.isinf(typed).any()):
            table.numbers[name] = typed


def fill_from_text(tables: list[Table], lines: list[str]) -> None:
    promised = sum(table.rows for table in tables)
    if len(lines) < promised:
        raise ValueError(f"it is cut short: its header promises {promised:,} lines, and {len(lines):,} follow")
    if len(lines) > promised and lines[promised][0] in "+-.0123456789":
        raise ValueError(f"its header promises only {promised:,} lines, and {len(lines):,} follow")
    for table in tables:
        own, lines = lines[: table.rows], lines[table.rows :]
        try:
            body = np.fromstring(" ".join(own), PARSED, sep=" ").tobytes()
        except ValueError:
            raise ValueError(f"its {table.name} lines have something other than numbers") from None
        bounds = PARSED.itemsize * np.cumsum([0, *(len(line.split()) for line in own)])
        fill(table, body, bounds, binary=False)
        restore_types(table)


def tables_of(content: bytes) -> dict[str, Table]:
    binary = re.match(rb"(?s).{0,50}?\nformat binary_(little|big).*?\nend_header[ \t]*\r?\n", content)
    lines = [line for line in map(str.strip, decode(binary[0] if binary else content).split("\n")) if line]
    if not lines or lines[0].lower() != "ply":
        raise ValueError("it does not start with 'ply'")
    if "end_header" not in lines:
        raise ValueError("it is cut short: its header has no 'end_header'")
    end = lines.index("end_header")
    byte_order: Literal["<", ">"] = ">" if binary and binary[1] == b"big" else "<"
    tables = declared_tables(lines[:end], byte_order)
    if binary:
        fill_from_binary(tables, content[binary.end() :], byte_order)
    else:
        fill_from_text(tables, lines[end + 1 :])
    return {table.name: table for table in tables}
