"""Write small structure files, and read them back."""

import warnings
from pathlib import Path

import ase.data
import numpy as np
import torch

from gpulab.workbook import read_structure

FILES = Path(__file__).parents[1] / "files"


def read(tmp_path, name, text):
    """The structure, and all that the reader warned of."""
    if text is not None:
        (tmp_path / name).write_text(text)
    with warnings.catch_warnings(record=True, action="always") as caught:
        structure = read_structure(tmp_path / name, torch.float64)
    return structure, " ".join(str(warning.message) for warning in caught)


def symbols(structure):
    return " ".join(ase.data.chemical_symbols[number] for number in structure.numbers)


def assert_same(structure, atoms, tolerance=1e-6):
    assert structure.numbers.tolist() == atoms.numbers.tolist()
    np.testing.assert_allclose(structure.positions, atoms.positions, atol=tolerance)
    np.testing.assert_allclose(structure.cell, atoms.cell.array, atol=tolerance)
    assert structure.pbc == tuple(atoms.pbc)


def pdb_atom(name, residue, position, element="", location="", number=1):
    """A name that starts with a space is in column 14, as the format asks for one-letter elements."""
    x, y, z = position
    return (
        f"HETATM    1 {name:<4}{location:1}{residue:<4}A{number:4}    "
        f"{x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00          {element:>2}\n"
    )


def mmcif_atom(name, residue, position, element="", location="", number=1):
    x, y, z = position
    return f"{element or '?'} {name.strip()} {location or '.'} {residue} A {number} {x} {y} {z}\n"


def pdb_file(atoms, cell=None, group=""):
    header = "" if cell is None else "CRYST1" + f"{cell:9.3f}" * 3 + "  90.00" * 3 + f" {group}\n"
    return header + "".join(pdb_atom(*atom) for atom in atoms) + "END\n"


def mmcif_file(atoms, cell=None, group=""):
    text = "data_x\n"
    if cell is not None:
        text += "".join(f"_cell.length_{axis} {cell}\n" for axis in "abc")
        text += "".join(f"_cell.angle_{angle} 90\n" for angle in ("alpha", "beta", "gamma"))
        text += f"_symmetry.space_group_name_H-M '{group}'\n"
    tags = "id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id auth_seq_id Cartn_x Cartn_y Cartn_z"
    text += "loop_\n" + "".join(f"_atom_site.{tag}\n" for tag in tags.split())
    return text + "".join(f"{serial} {mmcif_atom(*atom)}" for serial, atom in enumerate(atoms, 1))


def gro_file(atoms, box="1 1 1", decimals=3):
    text = f"title\n{len(atoms)}\n"
    for name, residue, position, *_ in atoms:
        text += f"    1{residue:<5}{name.strip():>5}    1"
        text += "".join(f"{value / 10:{decimals + 5}.{decimals}f}" for value in position) + "\n"
    return text + box + "\n"
