"""The one call to ASE's readers."""

import io
from pathlib import Path

import ase.io
from ase import Atoms


def first_frame(source: Path | list[str], ase_format: str) -> Atoms:
    """From a file, or from the lines of one."""
    file = source if isinstance(source, Path) else io.StringIO("\n".join(source) + "\n")
    atoms = ase.io.read(file, index=0, format=ase_format)
    assert isinstance(atoms, Atoms)  # only a slice gives a list
    return atoms
