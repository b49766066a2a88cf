"""GROMACS's GRO files. ASE reads the first frame, once it has the usual columns. The elements are ours to find."""

import re
import warnings
from pathlib import Path

from ase import Atoms

from gpulab.workbook.data.atoms.elements import elements
from gpulab.workbook.data.atoms.frames import first_frame
from gpulab.workbook.data.atoms.sites import Site, without_virtual_sites


def usual_row(row: str) -> str:
    """ASE takes eight characters for a coordinate. The gap between the decimal points gives a file's own width."""
    points = [point.start() for point in re.finditer(r"\.", row[20:])]
    if len(points) < 3:
        raise ValueError(f"an atom's line must have three coordinates from column 21 on: {row!r}")
    width = points[1] - points[0]
    fields = [row[start : start + width].strip() for start in range(20, 20 + 3 * width, width)]
    return row[:20] + "".join(f"{field:>8.8}" for field in fields)


def usual_box(line: str) -> str:
    """With spaces, which a box of 1,000 nm or more leaves no room for."""
    words = re.sub(r"(\.\d{5})(?=-|\d{4,}\.)", r"\1 ", line).split()
    if len(words) not in (3, 9) or not all(re.fullmatch(r"[-+.\deE]+", word) for word in words):
        raise ValueError(f"the line after the last atom must give the box as 3 or 9 numbers: {line!r}")
    return " ".join(words)


def load_gro(path: Path) -> Atoms:
    lines = path.read_text(encoding="utf-8").lstrip().split("\n")
    if len(lines) > 1 and lines[1].strip().isdecimal():  # if not, the title was blank
        del lines[0]
    if not lines[0].strip().isdecimal():
        raise ValueError("its second line must give the number of atoms")
    count, lines = int(lines[0]), lines[1:]
    rows = [line for line in lines[:count] if line.strip()]
    if len(rows) < count:
        raise ValueError(f"it is cut short: it promises {count:,} atoms, and {len(rows):,} lines follow")
    box = "".join(lines[count : count + 1]).strip()
    if not box:
        warnings.warn("it has no box after its last atom, so there is no cell", stacklevel=1)

    frame = ["", str(count), *map(usual_row, rows), usual_box(box) if box else "0 0 0"]
    read = first_frame(frame, "gromacs")
    sites = [
        Site(row[10:15].strip(), position, residue=row[5:10].strip(), residue_id=row[:5])
        for row, position in zip(rows, read.positions.tolist(), strict=True)
    ]
    sites = without_virtual_sites(sites)
    if not sites:
        return Atoms()
    return Atoms(elements(sites), [site.position for site in sites], cell=read.cell, pbc=read.cell.lengths() > 0)
