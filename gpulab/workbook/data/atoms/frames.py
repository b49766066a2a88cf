"""The call to `ase.io.read` that the readers share."""

import io
import re
from typing import BinaryIO

import ase.io
from ase import Atoms


def plain_exponents(numbers: str) -> str:
    """With e for the exponents of Mathematica (3.1*^-6) and Fortran (3.1D-6), which ASE refuses."""
    return re.sub(r"(?<=[\d.])(\*\^|[Dd])(?=[-+]?\d+(?!\S))", "e", numbers)


def first_frame(source: list[str] | BinaryIO, ase_format: str) -> Atoms:
    """From the lines of a text file, or from an open binary file."""
    file = io.StringIO("\n".join(source) + "\n") if isinstance(source, list) else source
    atoms = ase.io.read(file, index=0, format=ase_format)
    assert isinstance(atoms, Atoms)  # only a slice gives a list
    return atoms
