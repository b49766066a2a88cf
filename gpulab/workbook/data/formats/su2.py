"""SU2's meshes, with any number of zones. meshio keeps only the last zone's points, so they are read here."""

import re
from collections import defaultdict

import numpy as np

from gpulab.workbook.data.cells import SHAPES, Block, Contents
from gpulab.workbook.data.files import File, decode

SHAPE_OF = {1: "vertex", 3: "line", 5: "triangle", 9: "quad", 10: "tetra", 12: "hexahedron", 13: "wedge", 14: "pyramid"}


def promised_lines(keyword: str, section: str) -> list[str]:
    """The lines that follow a count, as in `NPOIN= 4`."""
    heading, *lines = section.split("\n")
    count = int(heading.split()[0])
    lines = [line for line in lines if line.strip()]
    if len(lines) < count:
        raise ValueError(f"it is cut short: {keyword} promises {count:,} lines, and {len(lines):,} follow")
    if len(lines) > count and lines[count].lstrip()[0] in "+-.0123456789":
        raise ValueError(f"{keyword} promises only {count:,} lines, and {len(lines):,} follow")
    return lines[:count]


def cell_blocks(lines: list[str]) -> list[Block]:
    """A line has the cell's type, its corners, and perhaps its number."""
    by_type = defaultdict(list)
    for line in lines:
        by_type[int(line.split(None, 1)[0])].append(line)
    blocks = []
    for number, rows in by_type.items():
        if number not in SHAPE_OF:
            raise ValueError(f"cells of type {number} are not supported")
        shape = SHAPE_OF[number]
        corners = columns(rows, 1, SHAPES[shape].corners or 0, np.int64)
        blocks.append(Block(shape, corners, np.zeros(len(rows), np.int64)))
    return blocks


def columns(lines: list[str], first: int, count: int, dtype: type) -> np.ndarray:
    try:
        return np.loadtxt(lines, dtype, usecols=range(first, first + count), ndmin=2)
    except ValueError as error:
        raise ValueError(f"a line has too few numbers, or something else in their place ({error})") from None


def load_zone(text: str, dimension: int) -> Contents:
    zone = Contents(np.empty((0, 3)))
    _, *pieces = re.split(r"(?m)^[ \t]*(\w+)[ \t]*=", text)
    for keyword, section in zip(pieces[::2], pieces[1::2], strict=True):  # others, such as FFD boxes, are no mesh
        if keyword == "NDIME":
            dimension = int(section.split()[0])
        elif keyword == "NPOIN":
            if dimension not in (2, 3):
                raise ValueError(f"NDIME must be 2 or 3, not {dimension}")
            if len(zone.points):
                raise ValueError("it has two NPOIN sections with no IZONE between them")
            points = columns(promised_lines(keyword, section), 0, dimension, np.float64)
            zone.points = np.pad(points, ((0, 0), (0, 3 - dimension)))
        elif keyword in ("NELEM", "MARKER_ELEMS"):
            zone.blocks += cell_blocks(promised_lines(keyword, section))
    return zone


def load_su2(file: File) -> Contents:
    text = re.sub(r"%.*|SEND_TO.*", "", decode(file.read()))  # SEND_TO parts a marker's count from its lines
    if not (dimension := re.search(r"NDIME\s*=\s*(\d+)", text)):
        raise ValueError("it has no NDIME line, so it is no SU2 mesh")
    zones = [zone for zone in re.split(r"IZONE.*", text) if "NPOIN" in zone]  # each counts its points from 0
    if not zones:
        raise ValueError("it has no NPOIN line, so it is cut short or holds no points")
    if (stated := re.search(r"NZONE\s*=\s*(\d+)", text)) and int(stated[1]) > len(zones):
        raise ValueError(f"it is cut short: NZONE promises {stated[1]} zones, and it has {len(zones)}")
    points: list[np.ndarray] = []
    blocks, fault = [], ""
    for zone in (load_zone(lines, int(dimension[1])) for lines in zones):
        if any(block.corners.min() < 0 or block.corners.max() >= len(zone.points) for block in zone.blocks):
            fault = f"a cell names a point that is not among the {len(zone.points):,} in its zone"
        earlier = sum(map(len, points))
        blocks += [block._replace(corners=block.corners + earlier) for block in zone.blocks]
        points.append(zone.points)
    return Contents(np.concatenate(points), blocks, cell_fault=fault)
