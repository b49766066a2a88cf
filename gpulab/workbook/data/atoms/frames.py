"""The call to `ase.io.read` that the readers share."""

import io
from typing import BinaryIO

import ase.io
from ase import Atoms


def first_frame(source: list[str] | BinaryIO, ase_format: str) -> Atoms:
    """From the lines of a text file, or from an open binary file."""
    file = io.StringIO("\n".join(source) + "\n") if isinstance(source, list) else source
    atoms = ase.io.read(file, index=0, format=ase_format)
    assert isinstance(atoms, Atoms)  # only a slice gives a list
    return atoms
