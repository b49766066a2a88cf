"""The CIF files of small molecules and minerals: ASE reads the sites, and their symmetry fills the cell.

`ase.io.read` would fill it too. But it ignores the setting of a space group that is only named, refuses older names
such as F m 3 m, and takes time that grows with the square of the number of sites.
"""

import io
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif
from scipy.spatial import KDTree

from gpulab.workbook.data.atoms.mmcif import load_mmcif

SAME_PLACE = 1e-3  # in fractions of the cell, as in ASE


def column(block: CIFBlock, *tags: str) -> list[Any]:
    """The values of the first of these tags that has any. CIF writes ? or . for none."""
    for tag in tags:
        values = block.get(tag, [])
        values = [None if value in ("?", ".", "") else value for value in np.array(values, object, ndmin=1)]
        if any(value is not None for value in values):
            return values
    return []


def element(label: str) -> str:
    """From a type such as FE3+, or a label such as Cl1, H2A or Ow."""
    label = label.capitalize()
    for symbol in (label[:2], label[:1]):
        if atomic_numbers.get(symbol):
            return symbol
    if re.match(r"D(?![a-z])", label):
        return "H"
    raise ValueError(f"cannot tell the element of site {label!r}")


def site_elements(block: CIFBlock) -> list[str]:
    if types := column(block, "_atom_site_type_symbol"):
        return [element(str(symbol or "?")) for symbol in types]
    # In a label, only a small letter belongs to the symbol: CA1 is a carbon. The exceptions are common capitals.
    labels = [str(label) for label in column(block, "_atom_site_label")]
    labels = [re.sub(r"^([HCNOP])(?![LURI])[A-Z].*", r"\1", label) for label in labels]
    return [element(re.sub("^Wat", "O", label)) for label in labels]


def symmetry_operations(block: CIFBlock) -> list[gemmi.Op]:
    if listed := column(block, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        return [gemmi.Op(triplet) for triplet in listed]
    if hall := column(block, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        return list(gemmi.symops_from_hall(hall[0]))
    names = column(block, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    names += column(block, "_space_group_it_number", "_symmetry_int_tables_number")
    name = re.sub("[()]", "", str(names[0])) if names else "P 1"
    origin = column(block, "_space_group_it_coordinate_system_code", "_symmetry_space_group_setting")
    alpha, _, gamma = block.get_cell().angles()  # they tell rhombohedral axes from hexagonal ones
    group = gemmi.find_spacegroup_by_name(name, alpha, gamma, prefer="2" if origin in ([2], ["2"]) else "1")
    if group is None:
        raise ValueError(f"its space group {names[0]!r} is unknown, and it lists no symmetry operations")
    return list(group.operations())


def major_component(block: CIFBlock, occupancies: np.ndarray) -> np.ndarray:
    """A mask of the sites that stay when each disordered part keeps only its most occupied group."""
    groups = column(block, "_atom_site_disorder_group") or [None] * len(occupancies)
    assemblies = column(block, "_atom_site_disorder_assembly") or [None] * len(occupancies)
    shares: dict[Any, dict[Any, float]] = defaultdict(dict)
    for assembly, group, occupancy in zip(assemblies, groups, occupancies, strict=True):
        if group:
            shares[assembly].setdefault(group, occupancy)
    major = {assembly: max(share, key=share.__getitem__) for assembly, share in shares.items()}
    chosen = [not group or group == major[assembly] for assembly, group in zip(assemblies, groups, strict=True)]
    is_mostly_there = (occupancies > 0.5) & (occupancies < 1)  # separate parts often share one unnamed assembly
    return (np.array(chosen) | is_mostly_there) & (occupancies > 0)


def fill_cell(sites: Atoms, operations: list[gemmi.Op], occupancies: np.ndarray) -> Atoms:
    """Each site's images. Of those that fall on one place, the most occupied stays."""
    matrices = np.array([operation.float_seitz() for operation in operations])
    rotated = np.einsum("oij,sj->soi", matrices[:, :3, :3], sites.get_scaled_positions())
    images = (rotated + matrices[:, :3, 3]).reshape(-1, 3) % 1
    images[images == 1] = 0  # a tiny negative number wraps to exactly 1
    source = np.arange(len(sites)).repeat(len(operations))

    earlier, later = KDTree(images, boxsize=1).query_pairs(SAME_PLACE, p=np.inf, output_type="ndarray").T
    kept = np.ones(len(images), bool)
    kept[np.where(occupancies[source[later]] > occupancies[source[earlier]], earlier, later)] = False
    return Atoms(sites.numbers[source[kept]], scaled_positions=images[kept], cell=sites.cell, pbc=True)


def read_sites(block: CIFBlock) -> Atoms:
    for tag in (*block.cell_tags, *(f"_atom_site_{kind}_{axis}" for kind in ("fract", "cartn") for axis in "xyz")):
        if any(isinstance(value, str) for value in np.array(block.get(tag, []), object, ndmin=1)):
            raise ValueError(f"{tag} has a value that is not a number")
    if "_atom_site_fract_x" in block and block.get_cellpar() is None:
        missing = next(tag for tag in block.cell_tags if tag not in block)
        raise ValueError(f"its coordinates are fractions of a cell, but it lacks {missing}")
    tags: dict[str, Any] = {**block, "_atom_site_type_symbol": site_elements(block)}
    return CIFBlock(block.name, tags).get_unsymmetrized_structure()


def load_cif(path: Path) -> Atoms:
    """Both kinds of file end in .cif. Only mmCIF has a dot in its tags."""
    text = path.read_text(encoding="utf-8")
    if re.search(r"(?im)^[ \t]*(loop_\s+)?_atom_site\.", text):
        return load_mmcif(path)
    stripped = "\n".join(line.strip() for line in text.split("\n"))  # a line of spaces would end a loop
    parsed = parse_cif(io.StringIO(stripped))
    blocks = [block for block in parsed if "_atom_site_fract_x" in block or "_atom_site_cartn_x" in block]
    if not blocks:
        raise ValueError("it holds no atoms: no block has _atom_site coordinates")
    block = blocks[0]
    if len(blocks) > 1:
        warnings.warn(f"it holds {len(blocks)} structures, and only the first, {block.name}, is read", stacklevel=1)

    sites = read_sites(block)
    stated = column(block, "_atom_site_occupancy") or [None] * len(sites)
    occupancies = np.array([1 if value is None else value for value in stated], float)
    kept = major_component(block, occupancies)
    if (occupancies < 1).any() or not kept.all():
        warnings.warn(
            "it is disordered. Of sites that share a place or a disorder assembly, only the most occupied are kept. "
            "Other partly occupied sites count as whole atoms, and may overlap",
            stacklevel=1,
        )
    if not sites.cell.rank:
        return sites[kept]
    return fill_cell(sites[kept], symmetry_operations(block), occupancies[kept])
