"""The CIF files of small molecules and minerals: which element each site is, and which atoms fill the cell.

ASE only parses them. It would read the type FE3+ as fluorine, misapply a space group that is not in its standard
setting, and take a half-empty site for a whole atom.
"""

import re
from collections import Counter, defaultdict

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock

from gpulab.workbook.data.atoms.cif_blocks import column, first_block, listed_positions
from gpulab.workbook.data.atoms.elements import SELDOM_ONE_LETTER, elements
from gpulab.workbook.data.atoms.mmcif import parse_mmcif
from gpulab.workbook.data.atoms.nearby import Nearby
from gpulab.workbook.data.atoms.sites import Site
from gpulab.workbook.data.atoms.symmetry import SAME_ATOM, copies, possible_symmetries
from gpulab.workbook.data.files import File, text_of

SAME_PLACE = 0.01  # in Angstrom, for sites that no symmetry has moved
ROUNDING = 0.015  # how far rounded occupancies, and the counts in a formula, may be off

Copies = tuple[np.ndarray, np.ndarray]  # each atom's position, and the listed site that it comes from


def element(label: str) -> str:
    """From a type such as FE3+, or a label such as Cl1, H2A or Ow."""
    for symbol in (label[:2].capitalize(), label[:1].upper()):
        if atomic_numbers.get(symbol):
            return symbol
    if re.match(r"D(?![A-Za-z])", label):
        return "H"
    raise ValueError(f"cannot tell the element of site {label!r}")


def formula_of(block: CIFBlock) -> dict[str, float]:
    """From 'Cl2 Mg', 'CL2 MG' or 'MgCl2'."""
    text = str(block.get("_chemical_formula_sum", ""))
    formula: dict[str, float] = defaultdict(float)
    for symbol, count in re.findall(r"(\b[A-Z]{2}(?![A-Za-z])|[A-Z][a-z]?)(\d*\.?\d+)?", text):
        formula["H" if symbol == "D" else symbol.capitalize()] += float(count or 1)
    return formula


def readings(label: str, formula: set[str]) -> list[str]:
    """The elements that a label may stand for. CA1 is calcium, or a carbon marked A."""
    one, two = label[:1], label[:2].capitalize()
    if not re.match("[A-Z]{2}", label) or one not in atomic_numbers or two not in atomic_numbers:
        return [element(re.sub("(?i)^Wat", "O", label))]
    in_formula = [symbol for symbol in (two, one) if symbol in formula]
    if label.startswith(SELDOM_ONE_LETTER) and in_formula != [one]:
        return [two]
    return in_formula or [two, one]


def site_elements(block: CIFBlock, labels: list[str]) -> list[str]:
    """Each site's symbol, or nothing where only its bonds can tell."""
    if types := column(block, "_atom_site_type_symbol"):
        return [element(str(symbol)) for symbol in types]
    formula = set(formula_of(block))
    # Where the formula has both and Ca1 accounts for its calcium, CA1 is carbon.
    formula -= {label[:2] for label in labels if re.match("[A-Z][a-z]", label) and label[0] in formula}
    options = [readings(label, formula) for label in labels]
    takers = Counter(symbol for symbols in options for symbol in symbols)
    # An element of the formula that only one site can be is that site's.
    options = [[symbol for symbol in own if symbol in formula and takers[symbol] == 1] or own for own in options]
    return [own[0] if len(own) == 1 else "" for own in options]


def has_stated_counts(block: CIFBlock, symbols: list[str], occupancies: np.ndarray, counts: np.ndarray) -> bool:
    """Whether so many copies of each site agree with the file's multiplicities, or else with its formula."""
    if stated := column(block, "_atom_site_symmetry_multiplicity", "_atom_site_site_symmetry_multiplicity"):
        return stated == counts.tolist()
    formula = formula_of(block)
    present = sorted(set(symbols) - {"H"})  # X-rays often miss the hydrogens
    if not present or not all(symbol in formula for symbol in present):
        return False
    units = [(counts * occupancies)[np.array(symbols) == symbol].sum() / formula[symbol] for symbol in present]
    stated_units = column(block, "_cell_formula_units_z") or units
    return bool(np.allclose(units, stated_units[0], rtol=ROUNDING))


def filled_cell(block: CIFBlock, symbols: list[str], occupancies: np.ndarray) -> Copies:
    cell = block.get_cell()
    fractions = cell.scaled_positions(listed_positions(block)).round(12)  # or a site at 0 might wrap around to 1
    fillings = {name: copies(fractions, operations, cell) for name, operations in possible_symmetries(block).items()}
    if len(fillings) == 1:
        return next(iter(fillings.values()))
    agreeing = [
        (positions, origins)
        for positions, origins in fillings.values()
        if has_stated_counts(block, symbols, occupancies, np.bincount(origins))
    ]
    if len(agreeing) != 1:
        choices = " or ".join(f"{name!r} ({len(origins):,} atoms)" for name, (_, origins) in fillings.items())
        raise ValueError(
            "its space group has several origins or settings, and nothing in the file tells which is meant: "
            f"name it {choices}, or list its operations"
        )
    return agreeing[0]


def major_sites(labels: list[str], symbols: np.ndarray, occupancies: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Which atoms stay. Of a group that has two places, the likelier does, as long as no element gains or loses."""
    shares = occupancies[origins]
    is_kept = shares > 0.5
    for symbol in np.unique(symbols[shares < 1]):
        partial = (symbols == symbol) & (shares < 1)
        if abs(shares[partial].sum() - is_kept[partial].sum()) > ROUNDING * partial.sum():
            site = origins[partial & (shares > 0)][0]
            raise ValueError(
                f"it is disordered: site {labels[site]!r} has an occupancy of {occupancies[site]:g}, so the cell has "
                "no one set of whole atoms. Delete the sites that you do not want, and set the others' occupancy to 1"
            )
    return is_kept


def without_repeats(atoms: Atoms, labels: np.ndarray, reach: float) -> Atoms:
    """A file may list a site and its own copy."""
    first, second = Nearby(atoms.positions, atoms.cell).pairs(reach)
    if (differ := atoms.numbers[first] != atoms.numbers[second]).any():
        one, other = labels[first[differ][0]], labels[second[differ][0]]
        raise ValueError(f"its sites '{one}' and '{other}' are two elements at one place: delete one of them")
    del atoms[np.unique(second)]
    return atoms


def load_cif(file: File) -> Atoms:
    text = text_of(file)
    if re.search(r"(?im)^[ \t]*(loop_\s+)?_atom_site\.", text):  # mmCIF, too, ends in .cif, but has a dot in its tags
        return parse_mmcif(text)
    block = first_block(text)
    labels = [str(label) for label in column(block, "_atom_site_label", "_atom_site_type_symbol")]
    if not labels:
        raise ValueError("it has neither _atom_site_type_symbol nor _atom_site_label to tell the elements from")
    symbols = site_elements(block, labels)
    stated = column(block, "_atom_site_occupancy") or [1] * len(labels)
    occupancies = np.array([1 if isinstance(share, str) else share for share in stated], float)

    cell = block.get_cell()
    if cell.rank:
        positions, origins = filled_cell(block, symbols, occupancies)
    else:
        positions, origins = listed_positions(block), np.arange(len(labels))
    atom_symbols = np.array(symbols, "U2")[origins]
    if not all(symbols):
        sites = [
            Site(symbols[site] or labels[site], position, stated=symbols[site])
            for site, position in zip(origins, positions.tolist(), strict=True)
        ]
        atom_symbols = np.array(elements(sites, cell))
    kept = major_sites(labels, atom_symbols, occupancies, origins)
    atoms = Atoms(atom_symbols[kept], positions[kept], cell=cell, pbc=cell.rank > 0)
    has_copies = len(origins) > len(labels)
    return without_repeats(atoms, np.array(labels)[origins[kept]], SAME_ATOM if has_copies else SAME_PLACE)
