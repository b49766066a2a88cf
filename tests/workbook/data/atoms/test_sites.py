"""Which of the sites in a PDB, mmCIF or GRO file are atoms, of which element, and whether they lie in a box."""

import itertools
from pathlib import Path

import ase
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook import read_structure
from tests.workbook.data.atoms.written import FILES, gro_file, mmcif_file, pdb_atom, pdb_file, read, symbols

WRITERS = {"a.pdb": pdb_file, "a.cif": mmcif_file, "a.gro": gro_file}


def water(residue="HOH"):
    return [(" O", residue, (0, 0, 0), "O"), (" H1", residue, (0.96, 0, 0), "H"), (" H2", residue, (0, 0.96, 0), "H")]


def in_a_row(residue, names, elements=""):
    sites = itertools.zip_longest(names.split(), elements.split(), fillvalue="")
    return [(f" {name}"[-4:], residue, (1.5 * index, 0, 0), element) for index, (name, element) in enumerate(sites)]


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("element", ["EP", ""])
@pytest.mark.parametrize("name", ["M", "MW", "M1", "OM", "D1", "EPW", "LP1", "DOH2"])
def test_the_virtual_sites_of_water_are_left_out(tmp_path, file, element, name):
    atoms = [*water(), (name, "HOH", (0.7, 0.2, 0), element)]
    structure, warned = read(tmp_path, file, WRITERS[file](atoms))
    assert symbols(structure) == "O H H"
    assert f"{file}: left out 1 virtual sites or Drude particles ({name})" in warned


@pytest.mark.parametrize("file", WRITERS)
def test_lone_pairs_and_drude_particles_outside_water_are_left_out(tmp_path, file):
    atoms = [*in_a_row("ACE", "C O LP1A", "C O"), (" DO", "ACE", (1.55, 0, 0))]
    structure, warned = read(tmp_path, file, WRITERS[file](atoms))
    assert symbols(structure) == "C O" and "left out 2" in warned


@pytest.mark.parametrize("file", ["a.pdb", "a.gro"])
@pytest.mark.parametrize(
    ("residue", "names", "expected"),
    [
        ("DOD", "O D1 D2", "O H H"),
        ("ASP", "CA OD1 OM HG", "C O O H"),
        ("CA", "CA", "Ca"),
        ("SOD", "SOD", "Na"),
        ("ION", "CL", "Cl"),
        ("AR", "AR", "Ar"),
        ("OEC", "MN1 MN2", "Mn Mn"),
        ("LIG", "Cu1 Cl1 C1", "Cu Cl C"),
        ("LIG", "Ca Cb", "C C"),
        ("GLY", "N Ca", "N C"),
        ("MOH", "C O Ho", "C O H"),
        ("OPC", "C1 OM", "C O"),
        ("GYP", "Ca S Ow Hw1", "Ca S O H"),
    ],
)
def test_elements_from_names(tmp_path, file, residue, names, expected):
    structure, warned = read(tmp_path, file, WRITERS[file](in_a_row(residue, names)))
    assert (symbols(structure), warned) == (expected, "")


@pytest.mark.parametrize("file", ["a.pdb", "a.gro"])
def test_every_element_that_ase_writes_comes_back(tmp_path, file):
    numbers = list(range(1, 104))
    ase.Atoms(numbers, [(2 * number, 0, 0) for number in numbers], cell=(210, 9, 9), pbc=True).write(tmp_path / file)
    assert read(tmp_path, file, None)[0].numbers.tolist() == numbers


@pytest.mark.parametrize("file", ["a.pdb", "a.gro"])
def test_one_residue_s_names_do_not_change_another_s_elements(tmp_path, file):
    atoms = in_a_row("CAL", "Ca C O1") + in_a_row("SOL", "Ow Hw1 Hw2") + in_a_row("LIG", "Ca Cb")
    assert symbols(read(tmp_path, file, WRITERS[file](atoms))[0]) == "Ca C O O H H C C"


def test_a_hydroxyl_that_the_box_cuts_in_two_is_like_the_others(tmp_path):
    atoms = [("O", "MOH", (5, 5, 5)), ("Ho", "MOH", (6, 5, 5)), ("O", "MOH", (9.5, 0, 0)), ("Ho", "MOH", (0.5, 0, 0))]
    assert symbols(read(tmp_path, "a.gro", gro_file(atoms))[0]) == "O H O H"


@pytest.mark.parametrize("name", ["tip4pew", "tip5p", "swm4ndp"])
def test_openmm_s_water_boxes_keep_the_atoms_that_have_an_element(name):
    from openmm import app, unit

    path = Path(app.__path__[0], "data", f"{name}.pdb")
    expected = app.PDBFile(str(path))
    atoms = [atom for atom in expected.topology.atoms() if atom.element is not None]
    with pytest.warns(UserWarning, match="virtual sites"):
        structure = read_structure(path, torch.float64)
    assert structure.numbers.tolist() == [atom.element.atomic_number for atom in atoms] == [8, 1, 1] * 895
    positions = np.array(expected.positions.value_in_unit(unit.angstrom))
    np.testing.assert_allclose(structure.positions, positions[[atom.index for atom in atoms]])


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
@given(sites=st.lists(st.tuples(st.sampled_from("CNOH"), st.booleans()), min_size=1, max_size=8))
def test_only_a_letter_makes_an_alternate_location(tmp_path_factory, file, sites):
    atoms = []
    for index, (element, is_split) in enumerate(sites):
        for shift, location in enumerate("AB" if is_split else [""]):
            atoms.append((f" {element}", "UNL", (2 * index, shift, 0), element, location))
    structure, _ = read(tmp_path_factory.mktemp("names"), file, WRITERS[file](atoms))
    assert symbols(structure).split() == [element for element, _ in sites]
    assert structure.positions.tolist() == [[2 * index, 0, 0] for index in range(len(sites))]


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        ("SER/CB/B SER/CB/C", [0]),
        ("SER/CB/A SER/CB/B SER/OG/C SER/OG/D", [0, 2]),
        ("SER/CB/A SER/OG/A CYS/CB/B CYS/SG/B", [0, 1]),
    ],
)
def test_the_first_alternate_location_stays(tmp_path, file, sites, expected):
    fields = [site.split("/") for site in sites.split()]
    atoms = [(f" {name}", residue, (x, 0, 0), name[0], letter) for x, (residue, name, letter) in enumerate(fields)]
    structure, _ = read(tmp_path, file, WRITERS[file](atoms))
    assert structure.positions[:, 0].tolist() == expected


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
@pytest.mark.parametrize("group", ["P 21 21 21", "P 1 21 1", "P -1", "C 2", "H 3", "P212121"])
def test_an_asymmetric_unit_has_no_cell(tmp_path, file, group):
    structure, warned = read(tmp_path, file, WRITERS[file](water(), 10, group))
    assert (symbols(structure), structure.cell, structure.pbc) == ("O H H", None, None)
    assert f"asymmetric unit of space group {group}," in warned


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
@pytest.mark.parametrize("group", ["P 1", "P1", "P 1 1 1", "P 1     1", ""])
def test_a_simulation_s_box_is_periodic(tmp_path, file, group):
    structure, warned = read(tmp_path, file, WRITERS[file](water(), 10, group))
    np.testing.assert_allclose(structure.cell, 10 * np.eye(3))
    assert (structure.pbc, warned) == ((True,) * 3, "")


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
def test_a_full_box_stays_periodic_under_a_crystal_s_old_space_group(tmp_path, file):
    as_dense_as_water = [(" O", "UNL", point, "O") for point in itertools.product(range(0, 10, 2), repeat=3)]
    structure, warned = read(tmp_path, file, WRITERS[file](as_dense_as_water, 10.7, "P 21 21 21"))
    assert structure.pbc == (True,) * 3 and "P 21 21 21 is ignored" in warned


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
def test_a_slab_of_water_stays_periodic_under_a_crystal_s_old_space_group(tmp_path, file):
    slab = [
        (name, residue, np.add(position, (x, y, 0)), element)
        for x, y in itertools.product(range(0, 21, 3), repeat=2)
        for name, residue, position, element in water()
    ]
    assert read(tmp_path, file, WRITERS[file](slab, 21, "P 21 21 21"))[0].pbc == (True,) * 3


@pytest.mark.parametrize("file", ["a.pdb", "a.cif"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_placeholder_is_no_cell(tmp_path, file, side):
    structure, warned = read(tmp_path, file, WRITERS[file](water(), side, "P 1"))
    assert (structure.cell, warned) == (None, "")


@pytest.mark.parametrize("end", ["ENDMDL\n", ""])
def test_only_the_first_model_is_read(tmp_path, end):
    models = [f"MODEL {x}\n{pdb_atom(' C', 'UNL', (x, 0, 0))}{end}" for x in (1, 2)]
    structure, _ = read(tmp_path, "a.pdb", "".join(models))
    assert structure.positions.tolist() == [[1, 0, 0]]


def test_the_cell_may_follow_the_models():
    structure = read_structure(FILES / "cryst1_after_model.pdb")
    assert structure.cell.tolist() == (20 * np.eye(3)).tolist()


def test_a_warning_points_at_the_caller(tmp_path):
    (tmp_path / "a.pdb").write_text(pdb_file(water(), 10, "P 2"))
    with pytest.warns(UserWarning) as caught:
        read_structure(tmp_path / "a.pdb")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.pdb", pdb_file(water())[:120], "line ends before its coordinates do"),
        ("a.pdb", pdb_file(water()).replace("   0.960", "********"), "columns 31 to 54 must hold 3 numbers"),
        ("a.pdb", pdb_file(water()).replace("   0.960", "     nan"), "atom 1 is not finite"),
        ("a.pdb", pdb_file(in_a_row("UNL", "Q1")), "element of atom 'Q1' in residue 'UNL'"),
        ("a.pdb", pdb_file(in_a_row("ALA", "BB SC1")), "coarse-grained bead"),
        ("a.pdb", pdb_file([], 10), "no atoms"),
        ("a.cif", mmcif_file(in_a_row("UNX", "UNK", "X")), "'UNK' in residue 'UNX' has no known element"),
        ("a.cif", mmcif_file(water()) + mmcif_file(water()[:1]).replace("data_x", "data_y"), "2 structures"),
        ("a.cif", mmcif_file(water())[:-5], "Wrong number of values"),
        ("a.gro", gro_file(in_a_row("DPPC", "NC3 PO4")), "coarse-grained bead"),
        ("a.gro", gro_file(in_a_row("W", "W")), "element of atom 'W' in residue 'W'"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, file, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{file}: .*{cause}"):
        read(tmp_path, file, text)
