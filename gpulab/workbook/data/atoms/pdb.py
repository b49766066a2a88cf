"""PDB files. Their element column is often missing or wrong, which misleads ASE, gemmi and OpenMM alike."""

import re

from ase import Atoms

from gpulab.workbook.data.atoms.box import set_box
from gpulab.workbook.data.atoms.comments import ipi_units
from gpulab.workbook.data.atoms.elements import elements
from gpulab.workbook.data.atoms.sites import Site, one_location, without_virtual_sites
from gpulab.workbook.data.files import File, text_of

COORDINATES = ((30, 38), (38, 46), (46, 54))
CELL = ((6, 15), (15, 24), (24, 33), (33, 40), (40, 47), (47, 54))


def numbers_in(line: str, columns: tuple[tuple[int, int], ...]) -> list[float]:
    try:
        return [float(line[start:stop]) for start, stop in columns]
    except ValueError:
        raise ValueError(f"columns {columns[0][0] + 1} to 54 must hold {len(columns)} numbers: {line!r}") from None


def names_are_aligned(text: str) -> bool:
    """By the format, only a two-letter element starts a short name in column 13. Not all files keep to it."""
    indented = re.search(r"(?m)^(ATOM  |HETATM).{6} [CNOH]", text)
    misplaced = re.search(r"(?m)^(ATOM  |HETATM).{6}[CNO]  ", text)
    return indented is not None and misplaced is None


def parse_site(line: str, aligned: bool, unit: float) -> Site:
    if len(line) < 54:
        raise ValueError(f"an atom's line ends before its coordinates do: {line!r}")
    name = line[12:16].strip()
    return Site(
        name,
        [number * unit for number in numbers_in(line, COORDINATES)],
        residue=line[17:21].strip(),
        residue_id=line[21:27],
        stated=re.sub("[^A-Za-z]", "", line[76:78]).capitalize(),
        location=line[16].strip(),
        hetero=line.startswith("HETATM"),
        flush_left=aligned and line[12] != " " and len(name) < 4,
    )


def load_pdb(file: File) -> Atoms:
    text = text_of(file)
    aligned = names_are_aligned(text)
    unit, cell_unit = ipi_units(text.partition("\n")[0] if text.startswith("TITLE") else "", default=1)
    sites: list[Site] = []
    cell_line, in_first_model = "", True
    for line in text.splitlines():
        if line.startswith("END") or (line.startswith("MODEL") and sites):
            in_first_model = False
        if not in_first_model and (cell_line or line.rstrip() == "END"):  # the cell may come after the models
            break
        if line.startswith("CRYST1"):
            cell_line = line
        elif in_first_model and line.startswith(("ATOM", "HETATM")):
            sites.append(parse_site(line, aligned, unit))

    sites = without_virtual_sites(one_location(sites))
    atoms = Atoms(positions=[site.position for site in sites])
    if cell_line:
        set_box(atoms, sites, numbers_in(cell_line, CELL), space_group=cell_line[54:66].strip())
        atoms.set_cell(atoms.cell.array * cell_unit)
    atoms.set_chemical_symbols(elements(sites, atoms.cell))
    return atoms
