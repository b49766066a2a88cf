"""GROMACS's GRO files. ASE reads only those with three decimals, and guesses their elements badly."""

import re

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.units import nm

from gpulab.workbook.data.atoms.elements import elements
from gpulab.workbook.data.atoms.sites import Site, without_virtual_sites
from gpulab.workbook.data.files import File, text_of

BOX_ORDER = [0, 4, 8, 1, 2, 3, 5, 6, 7]  # the diagonal comes first


def parse_site(row: str) -> Site:
    """The gap between the decimal points gives the width of a coordinate."""
    points = [point.start() for point in re.finditer(r"\.", row[20:])]
    if len(points) < 3:
        raise ValueError(f"an atom's line must have three coordinates from column 21 on: {row!r}")
    width = points[1] - points[0]
    position = [float(row[start : start + width]) * nm for start in range(20, 20 + 3 * width, width)]
    return Site(row[10:15].strip(), position, residue=row[5:10].strip(), residue_id=row[:5])


def parse_box(line: str) -> Cell:
    words = re.sub(r"(\.\d{5})(?=-|\d{4,}\.)", r"\1 ", line).split()  # 1,000 nm leave no room for a space
    if len(words) not in (3, 9) or not all(re.fullmatch(r"[-+.\deE]+", word) for word in words):
        raise ValueError(
            f"the line after the last atom must give the box as 3 or 9 numbers, or `0 0 0` for none, but is {line!r}"
        )
    box = np.zeros(9)
    box[BOX_ORDER[: len(words)]] = words
    return Cell(box.reshape(3, 3) * nm)


def load_gro(file: File) -> Atoms:
    lines = text_of(file).lstrip().split("\n")
    if len(lines) > 1 and lines[1].strip().isdecimal():  # if not, the title was blank
        del lines[0]
    if not lines[0].strip().isdecimal():
        raise ValueError("its second line must give the number of atoms")
    count, lines = int(lines[0]), lines[1:]
    rows = [line for line in lines[:count] if line.strip()]
    if len(rows) < count:
        raise ValueError(f"it is cut short: it promises {count:,} atoms, and {len(rows):,} lines follow")
    cell = parse_box("".join(lines[count : count + 1]).strip())
    sites = without_virtual_sites([parse_site(row) for row in rows])
    return Atoms(elements(sites, cell), [site.position for site in sites], cell=cell, pbc=cell.lengths() > 0)
