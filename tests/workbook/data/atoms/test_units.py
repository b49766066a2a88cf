"""The units and cells that the comments of XYZ and PDB files state."""

import numpy as np
import pytest
from ase.cell import Cell
from scipy.constants import angstrom, value

from gpulab.workbook import read_structure
from tests.workbook.data.atoms.written import FILES, pdb_file, read

BOHR = value("Bohr radius") / angstrom
CUBE = "# CELL(abcABC): 9 9 9 90 90 90"


def xyz(comment):
    return f"1\n{comment}\nC 1 2 3\n"


@pytest.mark.parametrize(("name", "sides"), [("ipi_bohr.xyz", [10.584] * 3), ("ipi_angstrom.xyz", [6, 7, 8])])
def test_carbon_monoxide_from_i_pi(name, sides):
    structure = read_structure(FILES / name)
    np.testing.assert_allclose(structure.positions, [[0, 0, 0], [0, 0, 1.128]], atol=1e-3)
    np.testing.assert_allclose(structure.cell, np.diag(sides), atol=1e-3)
    assert structure.pbc == (True,) * 3


@pytest.mark.parametrize(
    ("units", "positions", "cell"),
    [
        ("positions{angstrom} cell{atomic_unit}", 1, BOHR),
        ("Step: 0 x_centroid{nanometer}  cell{picometer}", 10, 0.01),
        ("Traj: positions{Angstrom}", 1, BOHR),
        ("positions{} cell{automatic}", BOHR, BOHR),
    ],
)
def test_i_pi_s_units(tmp_path, units, positions, cell):
    structure, _ = read(tmp_path, "a.xyz", xyz(f"{CUBE} {units}"))
    np.testing.assert_allclose(structure.positions, positions * np.array([[1, 2, 3]]))
    np.testing.assert_allclose(structure.cell, 9 * cell * np.eye(3))


@pytest.mark.parametrize("form", ["(abcABC)", "{H}", "[GENH]"])
def test_i_pi_s_forms_of_a_skewed_cell(tmp_path, form):
    cell = Cell.new([5, 6, 7, 80, 95, 110])
    numbers = {"(abcABC)": cell.cellpar(), "{H}": cell.array.T, "[GENH]": cell.array}[form]
    comment = f"# CELL{form}: {' '.join(map(str, numbers.ravel()))} cell{{angstrom}} positions{{angstrom}}"
    np.testing.assert_allclose(read(tmp_path, "a.xyz", xyz(comment))[0].cell, cell.array, atol=1e-12)


def test_i_pi_s_pdb(tmp_path):
    title = "TITLE   Step: 0 Bead: 0 positions{atomic_unit}  cell{nanometer}\n"
    structure, _ = read(tmp_path, "a.pdb", title + pdb_file([(" C", "1", (1, 2, 3))], 2, "P 1"))
    np.testing.assert_allclose(structure.positions, [[BOHR, 2 * BOHR, 3 * BOHR]])
    np.testing.assert_allclose(structure.cell, 20 * np.eye(3))


@pytest.mark.parametrize(
    ("comment", "unit"),
    [
        ("Coordinates in Bohr", BOHR),
        ("bohr", BOHR),
        ("water, geometry (a.u.)", BOHR),
        ('Properties=species:S:1:pos:R:3 units="nm"', 10),
        ("gradient in Hartree/Bohr", 1),
        ("dipole_units=bohr E = -76.4 a.u.", 1),
        ("Bohr's model of Fe_{2}O_{3}, excited at 500 nm", 1),
        ("NM-102, a dye", 1),
        ("H2 length_units=au", BOHR),
        ("coordinates in pm", 0.01),
        ("geometry: Pm-3m", 1),
        ("coordinates: Au cluster, repeat unit Au-S", 1),
        ("E = -76.026 (energy unit: a.u.)", 1),
        ("E = -76.026 in a.u.", 1),
        ("dipole 0.73, units a.u.", 1),
        ("time 41.3 (units: au)", 1),
        ("wavelength units: nm", 1),
        ("Energy units: a.u. units=angstrom", 1),
        ("gradient 1e-5 Hartree per Bohr, or Eh / bohr", 1),
        ("water (bohr) units=bohr", BOHR),
        ("from the Bohr institute units=angstrom", 1),
        ("energies in a.u.", 1),
    ],
)
def test_units_in_words(tmp_path, comment, unit):
    np.testing.assert_allclose(read(tmp_path, "a.xyz", xyz(comment))[0].positions, unit * np.array([[1, 2, 3]]))


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        (CUBE, "no unit for the positions: add"),
        (CUBE + " positions{furlong}", "'furlong' is unknown"),
        (CUBE + " positions{angstrom} cell{inch}", "'inch' is unknown"),
        (CUBE + " forces{atomic_unit} cell{atomic_unit}", "forces, and no positions"),
        ("geometry in bohr, converted to Angstrom", "both bohr and Angstrom"),
        *((words, "may mean .* Bohr") for words in ("water in bohr", "water [Bohr]", "Bohr units", "H2 in a.u.")),
        *((words, "another unit") for words in ("H2 units=au", "atomic units", "in nm", "nanometers", "water (pm)")),
        ("# CELL{H}: 1 2 3 positions{angstrom}", "9 as H"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, comment, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*a.xyz: .*{cause}"):
        read(tmp_path, "a.xyz", xyz(comment))
