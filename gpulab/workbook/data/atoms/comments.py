"""The units and the cell that a comment states: in the second line of an XYZ file, or in a PDB file's title."""

import re

import numpy as np
from ase.cell import Cell
from ase.units import Bohr

# In Angstrom. For i-PI, a unit that is empty or "automatic" is the atomic one.
UNITS = {
    "angstrom": 1,
    "ase": 1,
    "meter": 1e10,
    "nm": 10,
    "bohr": Bohr,
    "atomic_unit": Bohr,
    "automatic": Bohr,
    "": Bohr,
}
POWERS_OF_TEN = {"yotta": 24, "zetta": 21, "exa": 18, "peta": 15, "tera": 12, "giga": 9, "mega": 6, "kilo": 3}
POWERS_OF_TEN |= {"milli": -3, "micro": -6, "nano": -9, "pico": -12, "femto": -15, "atto": -18, "zepto": -21}
POWERS_OF_TEN |= {"yocto": -24, "": 0}
IPI_POSITIONS = re.compile(r"(?:positions|x_centroid\w*)\{([^}]*)\}")
IPI_CELL_UNIT = re.compile(r"cell\{([^}]*)\}")
IPI_OTHER_QUANTITY = re.compile(r"\b(?!cell\{)([a-zE][a-z_]+)\{[^}]*\}")
IPI_CELL = re.compile(r"CELL[(\[{](\w+)[)\]}]:?((?:\s*[-+.\d][-+.\deE]*)*)")
IPI_CELL_SIZES = {"abcABC": 6, "H": 9, "GENH": 9}
# As in "units=bohr", "Coordinates in Bohr" or just "bohr". "Gradient in Hartree/Bohr" says nothing of the positions.
POSITIONS_IN = r"\b(coord[a-z]*|positions|geometry|(length|pos|positions?)[_ ]units?)\W+(in\W+)?"
UNITS_ARE = r"(?<!wavelength )\bunits?\W+(in\W+)?"
ATOMIC_UNITS = r"(a\.u\b|(?-i:au|AU)\b|atomic.unit)"  # those of any quantity. "Au" is gold.
UNITS_IN_WORDS = {
    rf"({POSITIONS_IN}|{UNITS_ARE})bohr|{POSITIONS_IN}{ATOMIC_UNITS}|^\W*(in )?bohrs?\W*$": "bohr",
    rf"({POSITIONS_IN}|{UNITS_ARE})((?-i:nm)\b|nanomet)": "nanometer",
    rf"({POSITIONS_IN}|{UNITS_ARE})((?-i:pm)\b|picomet)": "picometer",
}

# As in "water (bohr)", "H2 in a.u." or "in nm", but not "Hartree/Bohr", "Bohr's", "energies in a.u." or "at 500 nm".
NO_OTHER_QUANTITY = r"^(?!.*(energ|force|grad|dipole|time|wavelength|\bE\s*=)).*"
MAY_NAME_THE_UNIT = [
    r"(?<![/*=\w])(?<!per )(?<!/ )bohrs?\b(?!['^*]| magneton)",
    rf"{NO_OTHER_QUANTITY}((\bin |{UNITS_ARE}|[(\[]){ATOMIC_UNITS}|atomic.unit)",
    rf"{NO_OTHER_QUANTITY}(^|\bin |[(\[])((?-i:nm|pm)\b|nanomet|picomet)",
]


def in_angstrom(unit: str) -> float:
    for prefix, power in POWERS_OF_TEN.items():
        base = unit.strip().lower().removeprefix(prefix)
        if unit.strip().lower().startswith(prefix) and base in UNITS:
            return UNITS[base] * 10.0**power
    raise ValueError(f"its unit of length {unit!r} is unknown: use angstrom, atomic_unit or one such as nanometer")


def ipi_units(comment: str, default: float) -> tuple[float, float]:
    """The units of the positions and of the cell, from i-PI's `positions{angstrom} cell{atomic_unit}`."""
    positions, cell = IPI_POSITIONS.search(comment), IPI_CELL_UNIT.search(comment)
    if not positions and (cell or IPI_CELL.search(comment)) and (other := IPI_OTHER_QUANTITY.search(comment)):
        raise ValueError(f"it holds i-PI's {other[1]}, and no positions")
    return in_angstrom(positions[1]) if positions else default, in_angstrom(cell[1]) if cell else default


def xyz_units(comment: str) -> tuple[float, float]:
    """The units of the positions and of the cell, in Angstrom."""
    if IPI_CELL.search(comment) or IPI_POSITIONS.search(comment):
        units = ipi_units(comment, default=Bohr)
        if not IPI_POSITIONS.search(comment):  # i-PI then takes the unit from its input file, which we do not have
            raise ValueError(
                "its comment has i-PI's cell, but no unit for the positions: add `positions{angstrom} cell{angstrom}` "
                "to that line, or the same with atomic_unit for Bohr"
            )
        return units
    for pattern, unit in UNITS_IN_WORDS.items():
        if re.search(pattern, comment, re.IGNORECASE):
            if "angstr" in comment.lower():
                raise ValueError(f"its comment names both {unit} and Angstrom: leave only the unit of the positions")
            return in_angstrom(unit), in_angstrom(unit)
    if "angstr" not in comment.lower() and re.search("|".join(MAY_NAME_THE_UNIT), comment, re.IGNORECASE):
        raise ValueError(
            "its comment may mean that the positions are in Bohr or another unit: add `units=angstrom`, "
            "or the same with bohr, nm or pm"
        )
    return 1, 1


def ipi_cell(comment: str) -> Cell | None:
    """In the file's own unit."""
    if not (header := IPI_CELL.search(comment)):
        return None
    form, words = header[1], header[2].split()
    if form not in IPI_CELL_SIZES or len(words) < IPI_CELL_SIZES[form]:
        raise ValueError(f"i-PI's cell has 6 numbers as abcABC, or 9 as H or GENH, and not {header[0]!r}")
    numbers = np.array(words[: IPI_CELL_SIZES[form]], float)
    if form == "abcABC":
        return Cell.new(numbers)
    return Cell(numbers.reshape(3, 3).T if form == "H" else numbers.reshape(3, 3))  # H has the vectors in its columns
