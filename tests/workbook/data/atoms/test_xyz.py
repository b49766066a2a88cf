import ase.build
import ase.io
import numpy as np
import pytest

from tests.workbook.data.atoms.written import assert_same, read, symbols

CARBON_MONOXIDE = {
    "atomic numbers": "2\n\n6 0 0 3.1e-6\n8 1.2 0 0\n",
    "QM9": "2\ngdb 7\t1.5\nC\t0\t0\t3.1*^-6\t-0.2\nO\t1.2\t0\t0\t0.2\n100.0\t200.0\t300.0\t400.0\nC=O\tC=O\n",
    "Fortran": "2\n\nC 0 0 3.1D-06\nO 0.12d+1 0 0\n",
    "labels": "2\n\nC1 0 0 3.1e-6\no 1.2 0 0\n",
    "free comment": "2 atoms\nit's 5\" wide, pbc=maybe\nC 0 0 3.1e-6\nO 1.2 0 0\n",
    "two frames": "2\n\nC 0 0 3.1e-6\nO 1.2 0 0\n1\n\nN 0 0 0\n",
    "numbers in columns": "2\nProperties=Z:I:1:pos:R:3\n6 0 0 3.1e-6\n8 1.2 0 0\n",
    "Tinker": "2\n1 C 0 0 3.1e-6 5 2\n2 O 1.2 0 0 6 1\n",
    "Tinker's names": "2 a title\n1 CA 0 0 3.1e-6 5 2\n2 OH 1.2 0 0 6 1\n",
}


@pytest.mark.parametrize("layout", CARBON_MONOXIDE)
def test_layouts(tmp_path, layout):
    structure, warned = read(tmp_path, "a.xyz", CARBON_MONOXIDE[layout])
    assert (symbols(structure), structure.cell, warned) == ("C O", None, "")
    assert structure.positions.tolist() == [[0, 0, 3.1e-6], [1.2, 0, 0]]


@pytest.mark.parametrize(
    "text",
    [
        '1\nlattice="4 0 0 0 5 0 0 0 6" properties=species:S:1:pos:R:3\nC 1 2 3\n',
        "1\n\nC 1 2 3\nVEC1 4 0 0\nVEC2 0 5 0\nVEC3 0 0 6\n",
        "1\n4 5 6 90 90 90\n1 C 1 2 3 5\n",
    ],
)
def test_cells(tmp_path, text):
    structure, _ = read(tmp_path, "a.xyz", text)
    assert_same(structure, ase.Atoms("C", [(1, 2, 3)], cell=(4, 5, 6), pbc=True))


@pytest.mark.parametrize("cell", ["", 'Lattice="4 0 0 0 4 0 0 0 4"'])
@pytest.mark.parametrize(
    "note",
    [
        'lattice="fcc"',
        'lattice="3.6 3.6 3.6"',
        'primitive-lattice="0 2 2 2 0 2 2 2 0"',
        'Lattice="5 0 0 0 5 0 0 0 5" lattice="0 2 2 2 0 2 2 2 0"',
        "properties=energy:-1.0 eV",
        "properties=energy:R:1",
        "Properties=species:S:1:pos:R:3 properties=pos:R:3:species:S:1",
    ],
)
def test_a_note_that_resembles_a_key_is_only_a_note(tmp_path, cell, note):
    structure, _ = read(tmp_path, "a.xyz", f"1\n{cell} {note}\nCu 1 2 3\n")
    expected = ase.io.read(tmp_path / "a.xyz")
    assert (symbols(structure), structure.positions.tolist()) == ("Cu", [[1, 2, 3]])
    np.testing.assert_allclose(0 if structure.cell is None else structure.cell, expected.cell.array)


def test_a_slab_with_forces_as_ase_writes_it(tmp_path):
    slab = ase.build.fcc111("Pt", (2, 2, 2), vacuum=5)
    slab.new_array("forces", np.ones((8, 3)))
    slab.info = {"energy": -1.5}
    slab.write(tmp_path / "a.extxyz")
    assert_same(read(tmp_path, "a.extxyz", None)[0], slab)


@pytest.mark.parametrize("text", ["3\n\nO 0 0 0\nM 0 0 .1\nD 0 0 1\n", "3\n1 O 0 0 0 1\n2 M 0 0 .1 2\n3 H 0 0 1 3\n"])
def test_virtual_sites_are_left_out(tmp_path, text):
    structure, warned = read(tmp_path, "a.xyz", text)
    assert symbols(structure) == "O H" and "left out 1 virtual" in warned
    assert structure.positions[:, 2].tolist() == [0, 1]


def test_particles_without_an_element_have_number_zero(tmp_path):
    ase.Atoms(positions=np.eye(3)).write(tmp_path / "a.xyz")
    assert read(tmp_path, "a.xyz", None)[0].numbers.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("C 0 0 0\n", "first line must give the number of atoms"),
        ("2\nC 0 0 0\nO 1 0 0\n", "lacks the comment line"),
        ("3\n\nC 0 0 0\n", "cut short"),
        ("1\n\nC 0 0 0\nO 1 0 0\n", "more atoms than the 1"),
        ("2\n\nC 0 0 0\nO 1 0\n", "an element and three coordinates: 'O 1 0'"),
        ("1\n\nQq 0 0 0\n", "'Qq' is neither"),
        ("1\n\n119 0 0 0\n", "'119' is neither"),
        ("1\n\nC 0 zero 0\n", "'zero'"),
        ("1\n\nC 0 inf 0\n", "atom 0 is not finite"),
        ("1\nAtoms. Timestep: 0\n1 0 0 0\n", "LAMMPS wrote its atom types"),
        ("3\n1 C 0 0 0 5\n2 C 1 0 0 5\n3 C 2 0\n", "Tinker's layout"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*a.xyz: .*{cause}"):
        read(tmp_path, "a.xyz", text)
