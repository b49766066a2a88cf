"""The bonds around the atoms of one name. A carbon named CL has neighbors where chlorine has no room for them."""

import statistics
from functools import cached_property

import numpy as np
from ase.cell import Cell
from ase.data import chemical_symbols, covalent_radii

from gpulab.workbook.data.atoms.nearby import Nearby
from gpulab.workbook.data.atoms.sites import Site

SAMPLE = 15  # of the atoms that share a name and a kind of residue, so many are measured
PARTNERS = ("H", "C", "N", "O", "S", "P", "B")  # the first letters of the neighbors whose bonds are measured
RADIUS = dict(zip(chemical_symbols, covalent_radii, strict=True))

Bond = tuple[str, float]  # a neighbor's first letter, and its distance


class Bonds:
    """Most files have no name in doubt, so the neighbors are looked up only when asked for."""

    def __init__(self, sites: list[Site], cell: Cell | None) -> None:
        self.sites, self.cell = sites, cell

    @cached_property
    def nearby(self) -> Nearby:
        return Nearby(np.array([site.position for site in self.sites]), self.cell)

    def of_site(self, index: int, in_residue: bool) -> list[Bond]:
        own, bonds = self.sites[index], []
        for other, distance in zip(*self.nearby.nearest(index), strict=True):
            site = self.sites[other]
            letter = site.name.lstrip("0123456789")[:1].upper()
            is_in_residue = (site.residue_id, site.residue) == (own.residue_id, own.residue)
            if letter in PARTNERS and (is_in_residue or not in_residue):
                bonds.append((letter, distance))
        return bonds

    def of_sites(self, indices: list[int], in_residue: bool) -> list[list[Bond]]:
        return [self.of_site(index, in_residue) for index in indices[:SAMPLE]]


def stretch(atoms: list[list[Bond]], symbol: str) -> float:
    """The median of the atoms' shortest bonds, as a multiple of the length that it would have for that element."""
    shortest = [
        min((length / (RADIUS[symbol] + RADIUS[partner]) for partner, length in bonds), default=np.inf)
        for bonds in atoms
    ]
    return statistics.median_low(shortest)
