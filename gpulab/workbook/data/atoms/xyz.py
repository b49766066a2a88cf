"""XYZ files: plain, extended, and as QM9 and Tinker write them."""

import io
import re

from ase import Atoms
from ase.cell import Cell
from ase.data import atomic_numbers, chemical_symbols
from ase.io.extxyz import read_xyz

from gpulab.workbook.data.atoms.comments import ipi_cell, xyz_units
from gpulab.workbook.data.atoms.elements import OFTEN_ONE_LETTER, elements
from gpulab.workbook.data.atoms.sites import VIRTUAL, Site, warn_of_virtual, without_virtual_sites
from gpulab.workbook.data.files import File, plain_exponents, text_of

NUMBER = r"[-+]?\.?\d\S*"
ATOM = re.compile(rf"\s*\w+(\s+{NUMBER}){{3}}")
TINKER_ATOM = re.compile(rf"\s*\d+\s+[A-Za-z]\S*(\s+{NUMBER}){{3}}\s+\d+")
TINKER_BOX = re.compile(rf"\s*{NUMBER}(\s+{NUMBER}){{5}}")
KEY_VALUES = {"Lattice": rf'"\s*{NUMBER}(\s+{NUMBER}){{8}}\s*"', "Properties": r"\S*pos(itions)?:R:3"}


def first_rows(lines: list[str], count: int) -> list[str]:
    if count > len(lines):
        raise ValueError(f"it is cut short: its first line promises {count:,} atoms, and {len(lines):,} lines follow")
    return lines[:count]


def is_tinker(lines: list[str]) -> bool:
    """Tinker has no comment line but perhaps a box, and numbers its atoms."""
    start = 1 if lines and TINKER_BOX.fullmatch(lines[0]) else 0
    rows = lines[start : start + 2]
    return bool(rows) and all(TINKER_ATOM.match(row) for row in rows)


def parse_tinker(lines: list[str], count: int) -> Atoms:
    box = [float(word) for word in lines[0].split()] if TINKER_BOX.fullmatch(lines[0]) else None
    sites = []
    for row in first_rows(lines[1:] if box else lines, count):
        if not TINKER_ATOM.match(row):
            raise ValueError(f"in Tinker's layout, an atom has a number, a name, three coordinates and a type: {row!r}")
        _, name, *position = row.split()[:5]
        sites.append(Site(name, [float(word) for word in position]))
    sites = without_virtual_sites(sites)
    return Atoms(elements(sites, Cell.new(box)), [site.position for site in sites], cell=box, pbc=box is not None)


def symbol_of(word: str) -> str:
    """From a symbol, an atomic number or a label such as C12. ASE's X stays, and gets the number 0."""
    if word.isdecimal() and int(word) < len(chemical_symbols):
        return chemical_symbols[int(word)]
    if word in ("D", "T"):
        return "H"
    for symbol in (word.capitalize(), word.rstrip("0123456789")):
        if symbol in atomic_numbers:
            return symbol
    raise ValueError(f"{word!r} is neither an element's symbol nor an atomic number")


def is_virtual(row: str) -> bool:
    name = row.split()[0]
    return name.capitalize() not in atomic_numbers and VIRTUAL.fullmatch(name.upper()) is not None


def plain_row(row: str) -> str:
    words = row.split()
    return " ".join([symbol_of(words[0]), plain_exponents(" ".join(words[1:4])), *words[4:]])


def correct_names(atoms: Atoms, names: list[str]) -> None:
    """Some programs write an atom's name where its symbol belongs, so CA may be a carbon."""
    if any(OFTEN_ONE_LETTER.fullmatch(name) for name in set(names)):
        listed = zip(names, atoms.positions.tolist(), atoms.get_chemical_symbols(), strict=True)
        sites = [Site(name, position, stated=symbol) for name, position, symbol in listed]
        atoms.set_chemical_symbols(elements(sites, atoms.cell))


def with_capital_keys(comment: str) -> str:
    """ASE ignores GPUMD's lattice= and properties=. In other files, these may be the writer's own notes."""
    for key, value in KEY_VALUES.items():
        if not re.search(rf"(?<!\S){key}\s*=", comment):
            comment = re.sub(rf"(?i)(?<!\S){key}(?=\s*=\s*{value})", key, comment, count=1)
    return comment


def parse_xyz(comment: str, lines: list[str], count: int) -> Atoms:
    if len(lines) == count - 1 and ATOM.match(comment):
        raise ValueError("it lacks the comment line that must follow the number of atoms")
    rows = first_rows(lines, count)
    if short := [row for row in rows if len(row.split()) < 4]:
        raise ValueError(f"an atom's line needs an element and three coordinates: {short[0]!r}")
    lattice_rows = [line for line in lines[count : count + 3] if line.lstrip().startswith("VEC")]
    if len(lines) > count and not lattice_rows and ATOM.match(lines[count]):
        raise ValueError(f"it has more atoms than the {count:,} that its first line promises")
    if comment.startswith("Atoms. Timestep") and all(row.split()[0].isdecimal() for row in rows):
        raise ValueError("LAMMPS wrote its atom types in place of elements: name them with `dump_modify element`")

    comment = with_capital_keys(comment)
    columns = re.search(r'Properties\s*=\s*"?(\S+)', comment)
    if columns and not re.search(r"(^|:)pos(itions)?:R:3", columns[1]):  # ASE would put them all at 0
        raise ValueError("its Properties name no pos:R:3 column")
    names = []
    if not columns or (columns[1].startswith("species:S:1:pos") and ":Z:" not in columns[1]):
        warn_of_virtual([row.split()[0] for row in rows if is_virtual(row)])
        rows = [row for row in rows if not is_virtual(row)]
        names = [row.split()[0] for row in rows]
        rows = [plain_row(row) for row in rows]
    is_extended = columns or re.search(r"Lattice\s*=", comment)  # ASE would try to parse free text too
    frame = "\n".join([str(len(rows)), comment if is_extended else "", *rows, *lattice_rows, ""])
    atoms = next(read_xyz(io.StringIO(frame), index=0))
    if (cell := ipi_cell(comment)) is not None:
        atoms.cell, atoms.pbc = cell, True
    unit, cell_unit = xyz_units(comment)
    atoms.positions *= unit
    atoms.set_cell(atoms.cell.array * cell_unit)
    correct_names(atoms, names)
    return atoms


def load_xyz(file: File) -> Atoms:
    header, *lines = text_of(file).strip().split("\n")
    if not (count := re.match(r"\d+(?!\S)", header)):
        raise ValueError(f"its first line must give the number of atoms, but is {header[:80]!r}")
    if is_tinker(lines):
        return parse_tinker(lines, int(count[0]))
    return parse_xyz(lines[0] if lines else "", lines[1:], int(count[0]))
