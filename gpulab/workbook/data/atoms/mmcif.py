"""The mmCIF files of large molecules, through gemmi."""

import gemmi
from ase import Atoms

from gpulab.workbook.data.atoms.box import set_box
from gpulab.workbook.data.atoms.cif_blocks import check_one_structure
from gpulab.workbook.data.atoms.sites import Site, one_location, without_virtual_sites


def list_sites(structure: gemmi.Structure, block: gemmi.cif.Block) -> list[Site]:
    extra_points = {row[0] for row in block.find("_atom_site.", ["id", "type_symbol"]) if row[1] in ("EP", "LP")}
    return [
        Site(
            site.atom.name,
            site.atom.pos.tolist(),
            residue=site.residue.name,
            residue_id=f"{site.chain.name} {site.residue.seqid}",
            stated="Ep" if str(site.atom.serial) in extra_points else site.atom.element.name,
            location=site.atom.altloc.strip("\0"),
        )
        for site in structure[0].all()
    ]


def parse_mmcif(text: str) -> Atoms:
    blocks = [block for block in gemmi.cif.read_string(text) if block.find_values("_atom_site.Cartn_x")]
    if not blocks:
        raise ValueError("it holds no atoms with Cartesian coordinates (_atom_site.Cartn_x)")
    check_one_structure(
        [block.name for block in blocks], [list(block.find_values("_atom_site.type_symbol")) for block in blocks]
    )
    structure = gemmi.make_structure_from_block(blocks[0])
    if len(structure) == 0:
        raise ValueError("its _atom_site table lacks a column that mmCIF requires, such as id or type_symbol")
    structure.merge_chain_parts()

    sites = without_virtual_sites(one_location(list_sites(structure, blocks[0])))
    if unknown := [site for site in sites if site.stated == "X"]:
        raise ValueError(f"atom {unknown[0].name!r} in residue {unknown[0].residue!r} has no known element")
    atoms = Atoms([gemmi.Element(site.stated).atomic_number for site in sites], [site.position for site in sites])
    other_name = gemmi.cif.as_string(blocks[0].find_value("_space_group.name_H-M_alt") or "?")
    set_box(atoms, sites, structure.cell.parameters, structure.spacegroup_hm or other_name)
    return atoms
