"""Elements from the names of atoms. CA is carbon in a protein and calcium on its own, so the residue decides."""

import re

from ase.data import atomic_numbers

from gpulab.workbook.data.atoms.sites import Site

CHARMM_IONS = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "CES": "Cs", "LIT": "Li", "BAR": "Ba"}
CHARMM_IONS |= {"RUB": "Rb", "MAG": "Mg", "CAD": "Cd"}
ONE_LETTER = ("H", "C", "N", "O", "S", "P", "F", "I", "B", "K")
NEVER_ONE_LETTER = ("CL", "BR", "FE", "ZN", "MG", "MN", "SE", "SI")
HYDROGEN_NAMES = ("Ho", "He", "Hg", "Hf", "Hs")  # programs copy them from the name to the element column
AMINO_ACIDS = {"ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE"}
AMINO_ACIDS |= {"LEU", "LYS", "MET", "PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL"}
BEADS = ("BB", "BAS", "PO4", "GL1")  # of Martini's proteins and lipids


def letters_of(name: str) -> str:
    """Without digits, primes and charges, such as that of CHARMM's CU2P."""
    return re.sub(r"(?<=[A-Z]{2})\dP$|[^A-Z]", "", name.upper())


def element(site: Site, trust_case: bool) -> str:
    name, letters = site.name.upper(), letters_of(site.name)
    alone = letters == letters_of(site.residue) or site.residue.upper() == "ION" or name.endswith(("+", "-"))
    if alone and letters in CHARMM_IONS:
        return CHARMM_IONS[letters]
    if atomic_numbers.get(site.stated):
        is_mercury = site.stated == "Hg" and site.hetero and site.flush_left
        is_hydrogen = site.stated in HYDROGEN_NAMES and name.startswith("H") and not alone and not is_mercury
        return "H" if is_hydrogen else site.stated
    if name in BEADS:
        raise ValueError(f"{site.name!r} in residue {site.residue!r} is a coarse-grained bead, which has no element")

    first, two = letters[:1], letters[:2].capitalize()
    if atomic_numbers.get(two):
        by_column = site.hetero and site.flush_left and first != "H"
        by_case = trust_case and len(two) == 2 and site.name.startswith(two) and first != "H"
        by_name = len(letters) == 2 and (alone or letters in NEVER_ONE_LETTER or first not in (*ONE_LETTER, "D"))
        if by_column or by_case or by_name:
            return two
    if first == "D":
        return "H"
    if first in ONE_LETTER:
        return first
    place = f" in residue {site.residue!r}" if site.residue else ""
    raise ValueError(f"cannot tell the element of atom {site.name!r}{place}: start its name with its symbol")


def elements(sites: list[Site]) -> list[str]:
    # Cu1 is copper and Ca1 calcium, unless a name like Cb, or an amino acid's Ca, shows that case means nothing.
    mixed_case = [site for site in sites if re.match("[A-Z][a-z]", site.name)]
    trust_case = all(site.name[:2] in atomic_numbers and site.residue.upper() not in AMINO_ACIDS for site in mixed_case)
    return [element(site, trust_case) for site in sites]
