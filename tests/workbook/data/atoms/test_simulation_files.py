"""POSCAR, GRO and ASE's trajectories."""

import gzip

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.constraints import FixAtoms
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook import read_structure
from tests.workbook.data.atoms.written import FILES, assert_same, gro_file, read, symbols
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy

FORMATS = {".vasp": "vasp", ".gro": "gromacs", ".cif": "cif", ".traj": "traj"}
WATER = [("OW", "SOL", (1.2345, 0, 0)), ("HW1", "SOL", (2, 0, 0)), ("HW2", "SOL", (1, 1, 0))]


def crystal(seed=0, count=3):
    random = np.random.default_rng(seed)
    cell = [*random.uniform(5, 9, 3), *random.uniform(75, 105, 3)]
    fractions = random.uniform(0.01, 0.99, (count, 3))
    return Atoms(random.choice([1, 6, 8, 14, 26], count), scaled_positions=fractions, cell=cell, pbc=True)


def poscar(title="any title", species="Fe O\n1 2", scale="1.0", mode="Direct"):
    return f"{title}\n{scale}\n4 0 0\n0 4 0\n0 0 4\n{species}\n{mode}\n0 0 0\n0.5 0 0\n0 0.5 0\n"


@pytest.mark.parametrize("suffix", FORMATS)
@given(seed=st.integers(0, 1000), count=st.integers(1, 30))
def test_what_ase_writes_comes_back(tmp_path_factory, suffix, seed, count):
    folder, atoms = tmp_path_factory.mktemp("written"), crystal(seed, count)
    atoms.write(folder / f"a{suffix}", format=FORMATS[suffix])
    structure, warned = read(folder, f"a{suffix}", None)
    assert_same(structure, atoms, tolerance=0.006 if suffix == ".gro" else 1e-6)
    assert warned == ""


@pytest.mark.parametrize("suffix", [".vasp", ".gro", ".cif"])
@pytest.mark.parametrize("how", SAVED_AS)
def test_as_people_save_them(tmp_path, suffix, how):
    crystal().write(tmp_path / "clean", format=FORMATS[suffix])
    structure = read_structure(awkward_copy(tmp_path, suffix, (tmp_path / "clean").read_bytes(), how))
    assert_same(structure, ase.io.read(tmp_path / "clean", format=FORMATS[suffix]), tolerance=1e-5)


POSCARS = {
    "plain": poscar(),
    "blank title": poscar(title=""),
    "potentials' names": poscar(species="Fe_pv/1a2b3c O_s\n1 2 ! counts"),
    "wrapped names": poscar(species="Fe O\nO\n1 1\n1"),
    "VASP 4": poscar("Fe O and more", "1 2"),
    "VASP 4 with a formula": poscar("FeO2", "1 2"),
    "volume": poscar(scale="-64"),
    "scaled Cartesian": poscar(scale="4", mode="cartesian").replace("4 0 0\n0 4 0\n0 0 4", "1 0 0\n0 1 0\n0 0 1"),
    "Fortran's exponents": poscar(scale="1.0D+00").replace("0.5", "5.0d-1").replace("4 0 0", "0.4D1 0 0"),
    "velocities": poscar() + "\n" + "0.1 0.1 0.1\n" * 3,
}


@pytest.mark.parametrize("layout", POSCARS)
def test_poscar_layouts(tmp_path, layout):
    expected = Atoms("FeO2", [(0, 0, 0), (2, 0, 0), (0, 2, 0)], cell=(4, 4, 4), pbc=True)
    assert_same(read(tmp_path, "POSCAR", POSCARS[layout])[0], expected)


@pytest.mark.parametrize("name", ["POSCAR", "CONTCAR", "POSCAR-001", "FeO2_contcar.relaxed", "FeO2.poscar"])
def test_poscar_names_and_selective_dynamics(tmp_path, name):
    atoms = crystal()
    atoms.set_constraint(FixAtoms([0]))
    atoms.write(tmp_path / name, format="vasp")
    assert_same(read(tmp_path, name, None)[0], atoms)


def test_a_poscar_that_counts_too_few_atoms_is_refused(tmp_path):
    with pytest.raises(ValueError, match="more atoms than the 2 that it counts"):
        read(tmp_path, "POSCAR", poscar(species="Fe O\n1 1"))


def test_a_poscar_that_fortran_wrote():
    assert read_structure(FILES / "fortran_exponent.poscar").positions.tolist() == [[0, 0, 0], [2, 2, 2]]


def test_an_extension_counts_for_more_than_the_word_poscar(tmp_path):
    assert symbols(read(tmp_path, "POSCAR.xyz", "1\n\nC 0 0 0\n")[0]) == "C"


GROS = {
    "five decimals": gro_file(WATER, decimals=5),
    "blank title": gro_file(WATER, decimals=5).removeprefix("title"),
    "velocities": gro_file(WATER, decimals=5).replace("0000\n", "0000  0.100000  0.100000  0.100000\n"),
    "two frames": gro_file(WATER, decimals=5) + gro_file(WATER[:1], "2 2 2"),
}


@pytest.mark.parametrize("layout", GROS)
def test_gro_layouts(tmp_path, layout):
    expected = Atoms("OH2", [position for *_, position in WATER], cell=(10, 10, 10), pbc=True)
    assert_same(read(tmp_path, "a.gro", GROS[layout])[0], expected)


@pytest.mark.parametrize("decimals", [3, 4, 5, 9])
def test_gro_coordinates_that_touch(tmp_path, decimals):
    position = (-1234.56, 12345.67, -9876.54)
    structure, _ = read(tmp_path, "a.gro", gro_file([("C", "UNL", position)], decimals=decimals))
    np.testing.assert_allclose(structure.positions, [position])


def test_gro_keeps_every_decimal(tmp_path):
    position = (-1234.56789, 0.12345678, 1)
    structure, _ = read(tmp_path, "a.gro", gro_file([("C", "UNL", position)], decimals=9))
    np.testing.assert_allclose(structure.positions, [position], rtol=1e-12)


def test_gro_boxes(tmp_path):
    touching, _ = read(tmp_path, "a.gro", gro_file(WATER, "1000.000002000.00000   3.00000"))
    assert touching.cell.diag().tolist() == [10000, 20000, 30]
    assert read(tmp_path, "a.gro", gro_file(WATER, "0 0 0"))[0].cell is None


@pytest.mark.parametrize(
    ("name", "pack"), [("a.traj", bytes), ("run@300K.TRAJ", bytes), ("a.traj.gz", gzip.compress), ("a.traj.gz", bytes)]
)
def test_the_first_frame_of_a_trajectory(tmp_path, name, pack):
    slab = crystal(1)
    slab.pbc = (True, True, False)
    ase.io.write(tmp_path / "written.traj", [slab, crystal(2)])
    (tmp_path / name).write_bytes(pack((tmp_path / "written.traj").read_bytes()))
    assert_same(read(tmp_path, name, None)[0], slab)


@pytest.mark.parametrize("size", [30, 60, 100, -5])
def test_a_trajectory_that_is_cut_short(tmp_path, size):
    crystal().write(tmp_path / "whole.traj")
    (tmp_path / "a.traj").write_bytes((tmp_path / "whole.traj").read_bytes()[:size])
    with pytest.raises(ValueError, match="a.traj: .*cut short"):
        read_structure(tmp_path / "a.traj")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("POSCAR", poscar("BCC Fe", "1 2"), "names no elements"),
        ("POSCAR", poscar("LiFePO4", "1 1 1"), "names no elements"),
        ("POSCAR", poscar(species="Fe\n1 2"), "an element for each of the 2 counts"),
        ("POSCAR", poscar(species="Fe O\n1 99999999999"), "cut short"),
        ("POSCAR", poscar()[:-4], "promises 3 atoms, and 2 have coordinates"),
        ("POSCAR", poscar()[:20], "no line counts the atoms"),
        ("POSCAR", poscar().replace("Direct\n", "") + "0 0 0\n", "Direct or Cartesian"),
        ("a.gro", gro_file(WATER, ""), "must give the box .* or `0 0 0` for none"),
        ("a.gro", "title\nthree\n", "second line must give the number of atoms"),
        ("a.gro", gro_file(WATER, "").replace("\n3\n", "\n5\n"), "promises 5 atoms, and 3 lines follow"),
        ("a.gro", gro_file(WATER).replace("\n3\n", "\n2\n"), "after the last atom must give the box"),
        ("a.gro", gro_file(WATER).replace("0.200", "x.200"), "x.200"),
        ("a.gro", gro_file(WATER).replace("   0.200", ""), "three coordinates"),
        ("a.traj", "PickleTrajectory", "old pickle format"),
        ("a.traj", "ITEM: TIMESTEP\n0\n", "not an ASE trajectory"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, file, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{file}: .*{cause}"):
        read(tmp_path, file, text)
