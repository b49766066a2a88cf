"""VASP's POSCAR and CONTCAR files, through ASE.

Alone, it would guess elements from the title, drop atoms that are not counted, and refuse a wrapped line of names.
"""

import io
import itertools
import re

from ase import Atoms
from ase.data import atomic_numbers
from ase.io.vasp import read_vasp

from gpulab.workbook.data.files import File, plain_exponents, text_of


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


def load_poscar(file: File) -> Atoms:
    text = text_of(file)
    lines = text.strip().split("\n")
    if re.match(r"\s*\n *[-\d. \t]+\n", text):  # a blank title, and then the scale
        lines.insert(0, "")
    header, body = lines[:5], lines[5:]

    # VASP wraps the names and the counts after 20 of each.
    name_lines = list(itertools.takewhile(lambda line: not leading_counts(line), body))
    count_lines = body[len(name_lines) :][: max(len(name_lines), 1)]
    counts = [count for line in count_lines for count in leading_counts(line)]
    if not counts:
        raise ValueError("after the title, the scale and the cell, no line counts the atoms of each element")
    names = " ".join(name_lines).split()[: len(counts)] or symbols_in_title(header[0], counts)
    symbols = [re.split("[_/]", name)[0] for name in names]  # as in Fe_pv/1a2b3c
    if len(symbols) < len(counts) or not all(symbol in atomic_numbers for symbol in symbols):
        raise ValueError(f"line 6 must name an element for each of the {len(counts)} counts, but is {body[0]!r}")

    body = body[len(name_lines) + len(count_lines) :]
    modes = 2 if body and body[0].strip().lower().startswith("s") else 1  # "Selective dynamics" takes a line
    if len(body) < modes or not body[modes - 1].strip()[:1].isalpha():
        raise ValueError("a line that says Direct or Cartesian must come before the coordinates")
    rows = list(itertools.takewhile(lambda row: len(row.split()) >= 3, body[modes : modes + sum(counts)]))
    if len(rows) < sum(counts):
        raise ValueError(f"it is cut short: it promises {sum(counts):,} atoms, and {len(rows):,} have coordinates")
    after = " ".join(body[modes + len(rows) :][:1])  # velocities would follow a blank line or a heading
    if re.match(r"(\s*[-+.\d][-+.\deEdD]*(\s|$)){3}", after):
        raise ValueError(f"it has coordinates for more atoms than the {sum(counts):,} that it counts")
    lines = [*header, " ".join(symbols), " ".join(map(str, counts)), *body[:modes], *rows]
    return read_vasp(io.StringIO(plain_exponents("\n".join(lines))))
