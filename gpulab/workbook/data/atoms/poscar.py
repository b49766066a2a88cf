"""VASP's POSCAR and CONTCAR files, through ASE."""

import itertools
import re
from pathlib import Path

from ase import Atoms
from ase.data import atomic_numbers

from gpulab.workbook.data.atoms.frames import first_frame


def symbols_in_title(title: str, counts: list[int]) -> list[str]:
    """VASP 4 lists no elements, but by custom the title does. ASE would guess more, and find boron in "BCC Fe"."""
    words = title.split()[: len(counts)]
    if len(words) == len(counts) and all(word in atomic_numbers for word in words):
        return words
    formula = re.match(r"\s*([A-Z][a-z]?\d*\s*)+(?!\S)", title)
    parts = re.findall(r"([A-Z][a-z]?)(\d*)", formula[0]) if formula else []
    if len(parts) == len(counts) and all(symbol in atomic_numbers for symbol, _ in parts):
        formula_units = {count / int(digits or 1) for (_, digits), count in zip(parts, counts, strict=True)}
        if len(formula_units) == 1:
            return [symbol for symbol, _ in parts]
    raise ValueError("it names no elements, as in VASP 4: add a line of their symbols above the line of counts")


def leading_counts(line: str) -> list[int]:
    return [int(word) for word in itertools.takewhile(str.isdecimal, line.split("!")[0].split())]


def load_poscar(path: Path) -> Atoms:
    text = path.read_text(encoding="utf-8")
    lines = text.strip().split("\n")
    if re.match(r"\s*\n *[-\d. \t]+\n", text):  # a blank title, and then the scale
        lines.insert(0, "")
    if len(lines) < 8:
        raise ValueError("it is cut short: a POSCAR has a title, a scale, a cell, counts, a mode and the atoms")
    if counts := leading_counts(lines[5]):
        lines.insert(5, " ".join(symbols_in_title(lines[0], counts)))
    elif not (counts := leading_counts(lines[6])):
        raise ValueError(f"line 6 or 7 must count the atoms of each element, but line 7 is {lines[6]!r}")

    symbols = [re.split("[_/]", word)[0] for word in lines[5].split()[: len(counts)]]  # as in Fe_pv/1a2b3c
    if len(symbols) < len(counts) or not all(symbol in atomic_numbers for symbol in symbols):
        raise ValueError(f"line 6 must name an element for each of the {len(counts)} counts, but is {lines[5]!r}")
    lines[5:7] = [" ".join(symbols), " ".join(map(str, counts))]

    start = 9 if lines[7].strip().lower().startswith("s") else 8  # "Selective dynamics" takes a line
    rows = list(itertools.takewhile(str.strip, lines[start : start + sum(counts)]))
    if len(rows) < sum(counts):
        raise ValueError(f"it is cut short: it promises {sum(counts):,} atoms, and {len(rows):,} lines follow")
    if short := [row for row in rows if len(row.split()) < 3]:
        raise ValueError(f"an atom's line needs three coordinates: {short[0]!r}")
    return first_frame(lines[:start] + rows, "vasp")
