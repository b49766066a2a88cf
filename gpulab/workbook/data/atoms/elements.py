"""Elements from the names of atoms. CA is carbon in a protein and calcium on its own, so the residue decides."""

import itertools
import re

from ase.data import atomic_numbers
from scipy.spatial import KDTree

from gpulab.workbook.data.atoms.sites import Site

CHARMM_IONS = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "CES": "Cs", "LIT": "Li", "BAR": "Ba"}
CHARMM_IONS |= {"RUB": "Rb", "MAG": "Mg", "CAD": "Cd"}
ONE_LETTER = ("H", "C", "N", "O", "S", "P", "F", "I", "B", "K")
NEVER_ONE_LETTER = ("CL", "BR", "FE", "ZN", "MG", "MN", "SE", "SI")
HYDROGEN_NAMES = ("Ho", "He", "Hg", "Hf", "Hs")  # programs copy them from the name to the element column
HYDROGEN_REACH = 1.55  # in Angstrom: hydrogen is 1.48 from silicon, and mercury 2 from oxygen or carbon
AMINO_ACIDS = {"ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE"}
AMINO_ACIDS |= {"LEU", "LYS", "MET", "PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL"}
BEADS = ("BB", "BAS", "PO4", "GL1")  # of Martini's proteins and lipids


def letters_of(name: str) -> str:
    """Without digits, primes and charges, such as that of CHARMM's CU2P."""
    return re.sub(r"(?<=[A-Z]{2})\dP$|[^A-Z]", "", name.upper())


def element(site: Site, by_case: bool) -> str:
    name, letters = site.name.upper(), letters_of(site.name)
    alone = letters == letters_of(site.residue) or site.residue.upper() == "ION" or name.endswith(("+", "-"))
    if alone and letters in CHARMM_IONS:
        return CHARMM_IONS[letters]
    if atomic_numbers.get(site.stated):
        is_mercury = site.stated == "Hg" and site.hetero and site.flush_left
        is_believed = alone or by_case or is_mercury
        is_hydrogen = site.stated in HYDROGEN_NAMES and name.startswith("H") and not is_believed
        return "H" if is_hydrogen else site.stated
    if name in BEADS:
        raise ValueError(f"{site.name!r} in residue {site.residue!r} is a coarse-grained bead, which has no element")

    first, two = letters[:1], letters[:2].capitalize()
    if atomic_numbers.get(two):
        by_column = site.hetero and site.flush_left and first != "H"
        by_name = len(letters) == 2 and (alone or letters in NEVER_ONE_LETTER or first not in (*ONE_LETTER, "D"))
        if by_column or by_case or by_name:
            return two
    if first == "D":
        return "H"
    is_metal = letters in ("U", "V", "Y") or (letters == "W" and not alone)  # on its own, W is Martini's water
    if first in ONE_LETTER or is_metal:
        return first
    place = f" in residue {site.residue!r}" if site.residue else ""
    raise ValueError(f"cannot tell the element of atom {site.name!r}{place}: start its name with its symbol")


def bonded_as_hydrogen(sites: list[Site]) -> set[tuple[str, str]]:
    """The residues and names, such as Ho, that lie too close to another atom to be a metal or helium."""
    suspects = [site for site in sites if site.name.startswith(HYDROGEN_NAMES)]
    heavy = [site.position for site in sites if not site.name.startswith("H")]
    if not suspects or not heavy:
        return set()
    distances, _ = KDTree(heavy).query([site.position for site in suspects])
    return {(site.residue, site.name) for site in itertools.compress(suspects, distances < HYDROGEN_REACH)}


def spelled_as_symbols(sites: list[Site]) -> set[tuple[str, str]]:
    """The residues and names, such as Cu1 and Ca1, whose small second letter belongs to the element."""
    names = {(site.residue, site.name) for site in sites if re.match("(?!Ow|Hw)[A-Z][a-z]", site.name)}
    # Case means nothing in an amino acid, or in a residue with a name like Cb. Any mineral may hold water's Ow and Hw.
    caseless = {residue for residue, name in names if name[:2] not in atomic_numbers or residue.upper() in AMINO_ACIDS}
    return {(residue, name) for residue, name in names if residue not in caseless} - bonded_as_hydrogen(sites)


def elements(sites: list[Site]) -> list[str]:
    spelled = spelled_as_symbols(sites)
    return [element(site, by_case=(site.residue, site.name) in spelled) for site in sites]
