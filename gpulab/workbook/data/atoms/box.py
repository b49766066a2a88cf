"""Whether the cell of a PDB or mmCIF file is a periodic box around its atoms."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.cell import Cell

from gpulab.workbook.data.atoms.sites import WATER, Site

# Atoms per cubic Angstrom. Water has 0.1. An asymmetric unit fills half of its cell at most, and so stays below this.
FULL_BOX = 0.075
FEWEST_IN_A_BOX = 100  # in a mineral's small cell, most atoms may lie on the symmetry elements and have no copies


def has_symmetry(space_group: str) -> bool:
    """Simulation programs write P 1 in many ways, or nothing, or a word that is no space group."""
    symbol = space_group.upper()
    return bool(re.match(r"[PABCFIRH] *[-1-6ABCDMN]", symbol)) and not re.fullmatch(r"P *1( 1)*( +\d+)?", symbol)


def is_whole_box(sites: list[Site], cell: Cell) -> bool:
    """A simulation may keep a crystal's space group. Its box is full, or holds mostly water with its hydrogens."""
    water_hydrogens = sum(site.name.startswith("H") for site in sites if WATER.match(site.residue.upper()))
    return len(sites) >= FEWEST_IN_A_BOX and (len(sites) >= FULL_BOX * cell.volume or water_hydrogens > len(sites) / 2)


def set_box(atoms: Atoms, sites: list[Site], parameters: Sequence[float], space_group: str) -> None:
    lengths = parameters[:3]
    if np.allclose(lengths, 1) or not any(lengths):  # both stand for "no cell"
        return
    cell = Cell.new(parameters)
    if has_symmetry(space_group):
        if not is_whole_box(sites, cell):
            warnings.warn(
                f"the atoms are the asymmetric unit of space group {space_group}, not a whole cell, so the cell is "
                "left out. If they do fill it, set the space group to P 1",
                stacklevel=1,
            )
            return
        warnings.warn(f"the atoms are a whole box, so space group {space_group} is ignored", stacklevel=1)
    atoms.cell = cell
    atoms.pbc = True
