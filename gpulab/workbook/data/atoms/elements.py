"""Elements from the names of atoms. CA is carbon in a protein and calcium on its own: the residue and bonds decide.

Where a name fits a light element and a heavy one, the first of these rules that applies decides:

1. A symbol in its proper case (Cu1), or in a HETATM name that starts in column 13, is heavy, unless it starts with H.
2. The usual names in an amino acid or a sugar are light: CA in ALA, and HO2'.
3. An atom whose bonds fit the light element, and are too short for the heavy one, is light.
4. An ion in a residue of its own name is heavy, and so are CL, BR, FE, SE and SI.
5. An atom with no bond that fits the light element is heavy, but refused if light atoms often have its name.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from ase.cell import Cell
from ase.data import atomic_numbers

from gpulab.workbook.data.atoms.bonds import Bond, Bonds, stretch
from gpulab.workbook.data.atoms.sites import Site

CHARMM_IONS = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "CES": "Cs", "LIT": "Li", "BAR": "Ba"}
CHARMM_IONS |= {"RUB": "Rb", "MAG": "Mg", "CAD": "Cd"}
# A name's first letter, where it may stand for an element alone. D is deuterium.
ONE_LETTER = {letter: letter for letter in "HCNOSPFIBK"} | {"D": "H"}
SELDOM_ONE_LETTER = ("CL", "BR", "FE", "ZN", "MG", "MN", "SE", "SI")
# A light atom and its place in a molecule (alpha, beta, ...), which happen to spell a symbol: CA, NE, HG, PB, HO.
OFTEN_ONE_LETTER = re.compile(r"H[A-Z]|[CNO][ABGDEH]|P[AB]|S[CG]|OS$|PO$|NP$")
PLUTONIUM = 94  # no one means a later element by CM, NO or SG
AMINO_ACIDS = {"ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE"}
AMINO_ACIDS |= {"LEU", "LYS", "MET", "PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL"}
AMINO_ACIDS |= {"ASH", "CYM", "CYX", "GLH", "HID", "HIE", "HIP", "HSD", "HSE", "HSP", "LYN", "MSE"}
BEADS = ("BB", "BAS", "PO4", "GL1")  # of Martini's proteins and lipids
# Bonds, as multiples of the sum of two covalent radii.
LONGEST_BOND = 1.1
LONGEST_TO_HYDROGEN = 1.6  # it may be generous, since a metal lies twice as far away
SHORTEST_BOND = 0.9
SHORTEST_METAL_BOND = 0.85

FindBonds = Callable[[bool], list[list[Bond]]]  # `Bonds.of_sites` for the atoms of one name


def letters_of(name: str) -> str:
    """Without digits, primes and charges, such as that of CHARMM's CU2P."""
    return re.sub(r"(?<=[A-Z]{2})\dP$|[^A-Z]", "", name.upper())


def stem_of(name: str) -> str:
    """The first run of letters. A symbol has no digit in it, so C1L is no chlorine."""
    return (re.findall("[A-Z]+", name.upper()) or [""])[0]


def described(site: Site) -> str:
    return f"{site.name!r} in residue {site.residue!r}" if site.residue else repr(site.name)


def is_amino_acid(residue: str) -> bool:
    """Force fields add a letter for a state or an end of the chain, as in LYSH and NALA."""
    return residue.upper()[:3] in AMINO_ACIDS or residue.upper()[1:] in AMINO_ACIDS


def is_bonded_as(light: str, atoms: list[list[Bond]]) -> bool:
    return stretch(atoms, light) < (LONGEST_TO_HYDROGEN if light == "H" else LONGEST_BOND)


def can_only_be(light: str, heavy: str, atoms: list[list[Bond]]) -> bool:
    """Whether the bonds fit the light element, and are too short for the heavy one."""
    if heavy.upper() in SELDOM_ONE_LETTER:  # oxygen is as close to perchlorate's chlorine as to a carbon
        atoms = [[(partner, length) for partner, length in bonds if partner in "HC"] for bonds in atoms]
        return is_bonded_as(light, atoms) and stretch(atoms, heavy) < SHORTEST_BOND
    never_bonds = heavy in ("He", "Ne") or atomic_numbers[heavy] > PLUTONIUM
    return is_bonded_as(light, atoms) and (never_bonds or stretch(atoms, heavy) < SHORTEST_METAL_BOND)


def one_of_two(site: Site, light: str, heavy: str, is_claimed: bool, find_bonds: FindBonds) -> str:
    """The element of a name that fits two. The file may claim the heavy one, as by the name of the residue."""
    stem = stem_of(site.name)
    is_claimed = is_claimed or stem in SELDOM_ONE_LETTER
    is_often_light = OFTEN_ONE_LETTER.match(stem) is not None
    if is_often_light and (is_amino_acid(site.residue) or site.name.endswith(("'", "*"))):  # a prime marks a sugar
        return light
    if atomic_numbers[heavy] > PLUTONIUM and not is_claimed:
        return light
    atoms = find_bonds(is_claimed)  # a clash with another residue does not overturn a claim
    if can_only_be(light, heavy, atoms):
        return light
    is_whole_name = len(stem) == 2 or stem in CHARMM_IONS or stem.startswith(SELDOM_ONE_LETTER)
    if is_claimed or (is_whole_name and not is_often_light and not is_bonded_as(light, atoms)):
        return heavy
    raise ValueError(
        f"atom {described(site)} may be {light} or {heavy}, and its bonds do not tell which: "
        f"rename it {light} or {heavy}, in that letter case"
    )


def element(site: Site, by_case: bool, find_bonds: FindBonds) -> str:
    name, stem = site.name.upper(), stem_of(site.name)
    alone = letters_of(name) == letters_of(site.residue) or site.residue.upper() == "ION" or name.endswith(("+", "-"))
    light, heavy = ONE_LETTER.get(stem[:1], ""), CHARMM_IONS.get(stem, stem[:2].capitalize())
    if len(stem) < 2 or not atomic_numbers.get(heavy):
        heavy = ""
    if alone and stem in CHARMM_IONS:
        return heavy
    by_column = site.hetero and site.flush_left
    if atomic_numbers.get(site.stated):
        # Programs copy the start of a name to the element column, and so turn CA into calcium and HO into holmium.
        # Scandium is believed, since its bonds can be as short as sulfur's.
        may_be_copied = site.stated == heavy and heavy != "Sc" and OFTEN_ONE_LETTER.match(stem)
        if not may_be_copied or alone or (by_column and (light != "H" or heavy == "Hg")):
            return site.stated
    elif name in BEADS:
        raise ValueError(f"{described(site)} is a coarse-grained bead, which has no element")
    elif name == "N71N":  # CHARMM's name for a hydrogen of NAD's amide
        return "H"

    if heavy and light != "H" and (by_case or (by_column and stem not in CHARMM_IONS)):
        return heavy
    if heavy and light:
        is_claimed = site.stated == heavy or by_case or (alone and len(stem) == 2)
        return one_of_two(site, light, heavy, is_claimed, find_bonds)
    if heavy and len(stem) == 2:
        return heavy
    if light:
        return light
    if stem in ("U", "V", "Y") or (stem == "W" and not alone):  # on its own, W is Martini's water
        return stem
    raise ValueError(f"cannot tell the element of atom {described(site)}: start its name with its symbol")


def spelled_as_symbols(sites: list[Site]) -> set[tuple[str, str]]:
    """The residues and names, such as Cu1 and Ca1, whose small second letter belongs to the element."""
    names = {(site.residue, site.name) for site in sites if re.match("(?!Ow|Hw)[A-Z][a-z]", site.name)}
    # Case means nothing in an amino acid, or in a residue with a name like Cb. Any mineral may hold water's Ow and Hw.
    caseless = {residue for residue, name in names if name[:2] not in atomic_numbers or is_amino_acid(residue)}
    return {(residue, name) for residue, name in names if residue not in caseless}


def elements(sites: list[Site], cell: Cell | None = None) -> list[str]:
    """Each site's symbol. Sites that the file describes alike are one element, which is worked out once."""
    alike = defaultdict(list)
    for index, site in enumerate(sites):
        alike[site.name, site.residue, site.stated, site.hetero, site.flush_left].append(index)
    spelled = spelled_as_symbols([sites[indices[0]] for indices in alike.values()])
    bonds = Bonds(sites, cell)
    symbols = [""] * len(sites)
    for indices in alike.values():
        site = sites[indices[0]]
        symbol = element(site, (site.residue, site.name) in spelled, partial(bonds.of_sites, indices))
        for index in indices:
            symbols[index] = symbol
    return symbols
