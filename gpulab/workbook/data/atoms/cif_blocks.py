"""Parse a small-molecule CIF with ASE, and pick the block that holds its structure."""

import io
import warnings
from typing import Any

import numpy as np
from ase.io.cif import CIFBlock, parse_cif

FRACTIONS = ["_atom_site_fract_x", "_atom_site_fract_y", "_atom_site_fract_z"]


def column(block: CIFBlock, *tags: str) -> list[Any]:
    """The values of the first of these tags that has any. CIF writes ? or . for none."""
    for tag in tags:
        values = np.array(block.get(tag, []), object, ndmin=1).tolist()
        if any(value not in ("?", ".", "") for value in values):
            return values
    return []


def check_one_structure(names: list[str], atoms: list[list[Any]]) -> None:
    """Blocks that list the same atoms are the frames of one structure. Among others, the first is no better."""
    if any(own != atoms[0] for own in atoms):
        listed = ", ".join(f"data_{name}" for name in names[:5]) + (", ..." if len(names) > 5 else "")
        raise ValueError(f"it holds {len(names)} structures ({listed}): save the one that you want in its own file")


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
    atoms = [column(block, "_atom_site_type_symbol", "_atom_site_label") for block in blocks]
    check_one_structure([block.name for block in blocks], atoms)
    if FRACTIONS[0] in blocks[0]:
        for tag in (*CIFBlock.cell_tags, *FRACTIONS):
            values = column(blocks[0], tag)
            if not values or any(isinstance(value, str) for value in values):
                raise ValueError(f"{tag} is missing, or has a value that is not a number")
        if blocks[0].get_cell().rank < 3:
            raise ValueError("its cell has no volume")
    return blocks[0]


def listed_positions(block: CIFBlock) -> np.ndarray:
    if FRACTIONS[0] in block:
        return np.column_stack([column(block, tag) for tag in FRACTIONS]) @ block.get_cell().array
    return np.column_stack([block[f"_atom_site_cartn_{axis}"] for axis in "xyz"]).astype(float)
