"""The CIF files of small molecules and minerals, through ASE.

Left alone, ASE reads the type FE3+ as fluorine, and refuses or misapplies a space group that is not in its standard
setting. So it gets the sites again, with plain symbols and a list of the symmetry operations.
"""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif
from ase.neighborlist import neighbor_list
from scipy.spatial import KDTree

from gpulab.workbook.data.atoms.elements import NEVER_ONE_LETTER
from gpulab.workbook.data.atoms.frames import first_frame
from gpulab.workbook.data.atoms.mmcif import load_mmcif

FRACTIONS = ["_atom_site_fract_x", "_atom_site_fract_y", "_atom_site_fract_z"]
SAME_PLACE = 1e-3  # in fractions of the cell, as in ASE
SAME_ATOM = 0.25  # in Angstrom: more than rounding moves a site, and far less than a bond


def column(block: CIFBlock, *tags: str) -> list[Any]:
    """The values of the first of these tags that has any. CIF writes ? or . for none."""
    for tag in tags:
        values = np.array(block.get(tag, []), object, ndmin=1).tolist()
        if any(value not in ("?", ".", "") for value in values):
            return values
    return []


def element(label: str) -> str:
    """From a type such as FE3+, or a label such as Cl1, H2A or Ow."""
    for symbol in (label[:2].capitalize(), label[:1].upper()):
        if atomic_numbers.get(symbol):
            return symbol
    if re.match(r"D(?![A-Za-z])", label):
        return "H"
    raise ValueError(f"cannot tell the element of site {label!r}")


def formula_elements(block: CIFBlock) -> set[str]:
    """From 'Cl Na', 'CL NA' or 'NaCl'."""
    formula = str(block.get("_chemical_formula_sum", ""))
    return {symbol.capitalize() for symbol in re.findall(r"\b[A-Z]{2}(?![A-Za-z])|[A-Z][a-z]?", formula)}


def readings(label: str, formula: set[str]) -> list[str]:
    """The elements that a label may stand for, the likeliest first. CA1 is calcium, or a carbon marked A."""
    one, two = label[:1], label[:2].capitalize()
    if not re.match("[A-Z]{2}", label) or one not in atomic_numbers or two not in atomic_numbers:
        return [element(re.sub("(?i)^Wat", "O", label))]
    if label.startswith(NEVER_ONE_LETTER):
        return [two]
    if in_formula := [symbol for symbol in (two, one) if symbol in formula]:
        return in_formula
    return [one, two] if re.match("[HCNOP][^URI]", label) else [two, one]


def site_elements(block: CIFBlock) -> list[str]:
    if types := column(block, "_atom_site_type_symbol"):
        return [element(str(symbol)) for symbol in types]
    labels = [str(label) for label in column(block, "_atom_site_label")]
    if not labels:
        raise ValueError("it has neither _atom_site_type_symbol nor _atom_site_label to tell the elements from")
    formula = formula_elements(block)
    # Where the formula has both and Ca1 accounts for its calcium, CA1 is carbon.
    formula -= {label[:2] for label in labels if re.match("[A-Z][a-z]", label) and label[0] in formula}
    options = {label: readings(label, formula) for label in labels}
    if guesses := [f"{label} as {symbols[0]}" for label, symbols in options.items() if len(symbols) > 1]:
        listed = ", ".join(guesses[:5]) + (", ..." if len(guesses) > 5 else "")
        warnings.warn(f"read labels that fit two elements ({listed}): add _atom_site_type_symbol", stacklevel=1)
    return [options[label][0] for label in labels]


def symmetry_operations(block: CIFBlock) -> list[gemmi.Op]:
    if listed := column(block, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        return [gemmi.Op(triplet) for triplet in listed]
    if hall := column(block, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        return list(gemmi.symops_from_hall(hall[0]))
    names = column(block, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    names += column(block, "_space_group_it_number", "_symmetry_int_tables_number")
    name = re.sub(r"[()]|\{.*", "", str(names[0])) if names else "P 1"
    origin = column(block, "_space_group_it_coordinate_system_code", "_symmetry_space_group_setting")
    alpha, _, gamma = block.get_cell().angles()  # they tell rhombohedral axes from hexagonal ones
    group = gemmi.find_spacegroup_by_name(name, alpha, gamma, prefer="2" if origin in ([2], ["2"]) else "1")
    if group is None:
        raise ValueError(f"its space group {names[0]!r} is unknown, and it lists no symmetry operations")
    return list(group.operations())


def first_block(text: str) -> CIFBlock:
    stripped = "\n".join(line.strip() for line in text.split("\n"))  # a line of spaces would end a loop
    stripped = stripped.removeprefix("#\\#CIF_2.0")  # ASE warns of this comment even if the rest is plain CIF
    with warnings.catch_warnings(action="error", category=UserWarning):  # ASE would drop a row or column and go on
        try:
            parsed = list(parse_cif(io.StringIO(stripped)))
        except UserWarning as fault:
            raise ValueError(f"a loop or a number is malformed. {fault}") from None
    blocks = [block for block in parsed if column(block, FRACTIONS[0], "_atom_site_cartn_x")]
    if not blocks:
        raise ValueError("it holds no atoms: no block has _atom_site coordinates")
    if len(blocks) > 1:
        warnings.warn(f"it holds {len(blocks)} structures, and only the first, {blocks[0].name}, is read", stacklevel=1)
    if FRACTIONS[0] in blocks[0]:
        for tag in (*CIFBlock.cell_tags, *FRACTIONS):
            values = column(blocks[0], tag)
            if not values or any(isinstance(value, str) for value in values):
                raise ValueError(f"{tag} is missing, or has a value that is not a number")
        if blocks[0].get_cell().rank < 3:
            raise ValueError("its cell has no volume")
    return blocks[0]


def without_near_copies(atoms: Atoms) -> Atoms:
    """Written as 0.333, a site misses its symmetry axis at 1/3, and its copies land beside it."""
    first, second = neighbor_list("ij", atoms, SAME_ATOM)
    is_copy = (first < second) & (atoms.numbers[first] == atoms.numbers[second])
    del atoms[np.unique(second[is_copy])]
    return atoms


def load_cif(path: Path) -> Atoms:
    text = path.read_text(encoding="utf-8")
    if re.search(r"(?im)^[ \t]*(loop_\s+)?_atom_site\.", text):  # mmCIF, too, ends in .cif, but has a dot in its tags
        return load_mmcif(path)
    block = first_block(text)
    symbols: Any = site_elements(block)
    sites = CIFBlock(block.name, {**block, "_atom_site_type_symbol": symbols}).get_unsymmetrized_structure()
    stated = column(block, "_atom_site_occupancy") or [1] * len(sites)
    occupancies = [1 if isinstance(share, str) else share for share in stated]
    if min(occupancies) < 1:
        warnings.warn(
            "it is disordered: partly occupied sites count as whole atoms, and may overlap. "
            "A place that several share gets the most occupied",
            stacklevel=1,
        )
    if not sites.cell.rank:
        return sites

    operations = symmetry_operations(block)
    sites.pbc = True
    fractions = sites.get_scaled_positions()
    if len(operations) == 1 and not KDTree(fractions, boxsize=1).query_pairs(SAME_PLACE, p=np.inf):
        sites.set_scaled_positions(fractions)
        return sites  # there is nothing to add or merge, and ASE would compare every pair of sites
    lines = ["data_sites", "_space_group_it_number 1", *(f"{tag} {block[tag]}" for tag in block.cell_tags)]
    lines += ["loop_", "_space_group_symop_operation_xyz", *(operation.triplet() for operation in operations)]
    lines += ["loop_", "_atom_site_type_symbol", *FRACTIONS, "_atom_site_occupancy"]
    for symbol, (x, y, z), share in zip(symbols, fractions, occupancies, strict=True):
        lines.append(f"{symbol} {x} {y} {z} {share}")
    return without_near_copies(first_frame(lines, "cif"))
