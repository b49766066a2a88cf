"""The symmetry operations of a small-molecule CIF, and the copies of its sites that they make."""

import re

import gemmi
import numpy as np
from ase.cell import Cell
from ase.io.cif import CIFBlock

from gpulab.workbook.data.atoms.cif_blocks import column
from gpulab.workbook.data.atoms.nearby import Nearby

SAME_ATOM = 0.25  # in Angstrom: more than rounding moves a site, and far less than a bond
# Changes of a squared length, as a share of it.
WORST_MISFIT = 0.03  # a cell's measured lengths and angles may miss those that its symmetry demands
SAME_MISFIT = 0.001

Operations = list[gemmi.Op]


def misfit(group: gemmi.SpaceGroup, cell: Cell) -> float:
    """How much the group's operations would change the distances in this cell."""
    rotations = np.array([operation.rot for operation in group.operations()]) / gemmi.Op.DEN
    metric = cell.array @ cell.array.T
    change = (rotations.transpose(0, 2, 1) @ metric @ rotations - metric) / np.outer(cell.lengths(), cell.lengths())
    return np.abs(change).max()


def groups_named(name: str) -> list[gemmi.SpaceGroup]:
    """The settings that a name or a number leaves open. P 21/c does not say which axis is the unique one."""
    if (named := gemmi.find_spacegroup_by_name(name)) is None:
        raise ValueError(f"its space group {name!r} is unknown, and it lists no symmetry operations")
    if re.search(r"(?i):|.[HR]$|^H", name):
        return [named]
    family = [group for group in gemmi.spacegroup_table() if group.number == named.number]
    if named.crystal_system_str() == "monoclinic" and "1" not in name.split():
        short = [word for word in named.hm.split() if word != "1"]
        return [group for group in family if [word for word in group.hm.split() if word != "1"] == short]
    return [group for group in family if group.hm == named.hm]


def possible_symmetries(block: CIFBlock) -> dict[str, Operations]:
    """The operations of each setting that the file's symmetry and cell allow, by its name."""
    if listed := column(block, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        return {"listed": [gemmi.Op(triplet) for triplet in listed]}
    if hall := column(block, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        return {hall[0]: list(gemmi.symops_from_hall(hall[0]))}
    names = column(block, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    names += column(block, "_space_group_it_number", "_symmetry_int_tables_number")
    name = re.sub(r"[()]|\{.*", "", str(names[0])).strip() if names else "P 1"
    groups = groups_named(name)
    misfits = [misfit(group, block.get_cell()) for group in groups]
    if min(misfits) > WORST_MISFIT:
        raise ValueError(
            f"its cell does not have the shape of space group {name!r}: give the group's full name in this setting, "
            "or list its operations"
        )
    groups = [group for group, own in zip(groups, misfits, strict=True) if own < min(misfits) + SAME_MISFIT]
    code = column(block, "_space_group_it_coordinate_system_code", "_symmetry_space_group_setting")
    origin = str(code[0])[:1] if code else ""
    groups = [group for group in groups if group.ext == origin] or groups
    if groups[0].monoclinic_unique_axis() == "b":  # the convention, where the angles do not say otherwise
        groups = groups[:1]
    return {group.xhm(): list(group.operations()) for group in groups}


def copies(fractions: np.ndarray, operations: Operations, cell: Cell) -> tuple[np.ndarray, np.ndarray]:
    """The positions of all the sites' distinct copies in the cell, and the site that each comes from.

    Written as 0.333, a site misses its symmetry axis at 1/3, and its copies land beside it. They count as one.
    """
    rotations = np.array([operation.rot for operation in operations]) / gemmi.Op.DEN
    shifts = np.array([operation.tran for operation in operations]) / gemmi.Op.DEN
    moved = np.einsum("oij,sj->soi", rotations, fractions) + shifts
    positions = (moved.reshape(-1, 3) % 1 % 1) @ cell.array  # -1e-20 % 1 is 1
    origins = np.arange(len(fractions)).repeat(len(operations))
    first, second = Nearby(positions, cell).pairs(SAME_ATOM)
    repeated = second[origins[first] == origins[second]]
    return np.delete(positions, repeated, axis=0), np.delete(origins, repeated)
