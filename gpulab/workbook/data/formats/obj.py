"""Wavefront OBJ. Libraries split its points by normal or texture, or drop its lines, so it is read here."""

import re
from collections import defaultdict

import numpy as np

from gpulab.workbook.data.cells import Block, Contents, polylines
from gpulab.workbook.data.files import File, decode


def load_obj(file: File) -> Contents:
    text = re.sub(r"#.*", "", decode(file.read()))
    points: list[list[float]] = []
    cells = defaultdict(list)  # by keyword and size
    fault = ""
    # A backslash continues a line of numbers. After a name, it ends a Windows path.
    for line in re.sub(r"\\[ \t]*\n(?=[ \t]*[-+.\d\\\n])", " ", text).split("\n"):
        keyword, *words = line.rstrip("\\ \t").split() or [""]
        try:
            if keyword == "v":
                points.append([float(word) for word in words[:3]])  # a weight or a color may follow
            elif keyword in ("f", "l"):
                numbers = [int(word.partition("/")[0]) for word in words]
                corners = [number + len(points) if number < 0 else number - 1 for number in numbers]
                cells[keyword, len(corners)].append(corners)
            elif keyword in ("curv", "surf"):
                fault = "it has free-form curves or surfaces, which have no edges: export it as polygons"
        except ValueError:
            raise ValueError(f"expected numbers in the line {line[:80]!r}") from None
    if len(sizes := sorted(set(map(len, points)))) > 1:
        raise ValueError(f"some of its points have {sizes[0]} coordinates, and others {sizes[-1]}")
    blocks = []
    for (keyword, _), rows in cells.items():
        nodes, no_data = np.array(rows, np.int64), np.zeros(len(rows), np.int64)
        blocks.append(polylines(nodes, no_data) if keyword == "l" else Block("polygon", nodes, no_data))
    return Contents(np.array(points), blocks, cell_fault=fault)
