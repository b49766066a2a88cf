"""Small-molecule CIF. The mmCIF of large molecules is tested beside PDB, in test_sites.py."""

import ase.io
import ase.spacegroup
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.workbook.data.atoms.written import assert_same, read, symbols

OPERATIONS = "loop_\n_symmetry_equiv_pos_as_xyz\n"


def cif_file(rows, symmetry="", columns="label", cell=(5, 5, 5, 90, 90, 90)):
    tags = ["length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma"]
    text = "data_x\n" + "".join(f"_cell_{tag} {value}\n" for tag, value in zip(tags, cell, strict=True))
    header = "".join(f"_atom_site_{tag}\n" for tag in [*columns.split(), "fract_x", "fract_y", "fract_z"])
    return f"{text}{symmetry}\nloop_\n{header}{rows}\n"


def places(positions, cell):
    fractions = np.asarray(positions) @ np.linalg.inv(np.asarray(cell))
    return sorted((fractions.round(5) % 1).round(5).tolist())


@given(number=st.integers(1, 230), origin=st.just(1))
@example(number=227, origin=2)
@example(number=141, origin=2)
def test_a_space_group_s_number_fills_the_cell_as_ase_does(tmp_path_factory, number, origin):
    cell = (30, 30, 30, 90, 90, 120 if 143 <= number <= 194 else 90)
    symmetry = f"_space_group_IT_number {number}\n_space_group_IT_coordinate_system_code {origin}"
    text = cif_file("C1 0.11(2) 0.23 0.37", symmetry, cell=cell)
    structure, _ = read(tmp_path_factory.mktemp("groups"), "a.cif", text)
    expected = ase.spacegroup.crystal("C", [(0.11, 0.23, 0.37)], spacegroup=number, setting=origin, cellpar=cell)
    assert places(structure.positions, structure.cell) == places(expected.positions, expected.cell)


@pytest.mark.parametrize(
    "symmetry",
    [
        "_symmetry_space_group_name_H-M 'P 1 21/n 1'",
        "_symmetry_space_group_name_H-M P2(1)/n\n_symmetry_Int_Tables_number 14",
        "_space_group_name_Hall '-P 2yn'",
        OPERATIONS + "x,y,z\n'1/2-X, 1/2+Y, 1/2-Z'\n-x,-y,-z\nx+0.5,-y+0.5,z+0.5",
    ],
)
def test_a_setting_that_is_not_the_standard_one(tmp_path, symmetry):
    structure, warned = read(tmp_path, "a.cif", cif_file("C1 0.1 0.2 0.3", symmetry))
    expected = [[0.1, 0.2, 0.3], [0.4, 0.7, 0.2], [0.6, 0.3, 0.8], [0.9, 0.8, 0.7]]
    assert (places(structure.positions, structure.cell), warned) == (expected, "")


@pytest.mark.parametrize(
    ("name", "row", "angles", "count"),
    [
        ("F m 3 m", "Cu 0 0 0", (90, 90, 90), 4),
        ("F d -3 m :1", "Si 0 0 0", (90, 90, 90), 8),
        ("F d -3 m :2", "Si 0.125 0.125 0.125", (90, 90, 90), 8),
        ("R -3 m", "Bi 0.2 0.2 0.2", (57, 57, 57), 2),
        ("R -3 m", "Bi 0 0 0.2", (90, 90, 120), 6),
        ("P 63/m m c", "Mg 0.3333 0.6667 0.25", (90, 90, 120), 2),
        ("P 63/m m c", "Mg 0.333 0.667 0.25", (90, 90, 120), 2),
        ("P 63/m m c", "Mg 0.33 0.67 0.25", (90, 90, 120), 2),
        ("P 63/m m c", "Mg1 0.333 0.667 0.25\nMg2 0.67 0.33 0.75", (90, 90, 120), 2),
        ("R -3 m", "Po 0.333 0.666 0.666", (90, 90, 120), 3),
        ("P -1", "C 0.999 0 0", (90, 90, 90), 1),
        ("P -1", "H 0.074 0 0", (90, 90, 90), 2),
    ],
)
def test_well_known_crystals(tmp_path, name, row, angles, count):
    text = cif_file(row, f"_symmetry_space_group_name_H-M '{name}'", cell=(5, 5, 5, *angles))
    assert len(read(tmp_path, "a.cif", text)[0].numbers) == count


@pytest.mark.parametrize(
    ("column", "names", "expected"),
    [
        ("type_symbol", "FE3+ CL1- Ca2+ O2- D", "Fe Cl Ca O H"),
        ("label", "CL1 MO1 Ca1 CA1 HO2 H2A Ow Wat1 D1", "Cl Mo Ca C H H O O H"),
    ],
)
def test_elements(tmp_path, column, names, expected):
    rows = "\n".join(f"{name} 0.{index} 0 0" for index, name in enumerate(names.split()))
    assert symbols(read(tmp_path, "a.cif", cif_file(rows, columns=column))[0]) == expected


@pytest.mark.parametrize(
    ("formula", "labels", "expected"),
    [
        ("'Cl Na'", "NA1 CL1", "Na Cl"),
        ("'CL2 CO'", "CO1 CL1", "Co Cl"),
        ("PbS", "PB S", "Pb S"),
        ("'C2 H N O S'", "CA CD1 HO1 NA SG WAT1", "C C H N S O"),
        ("'C Ca'", "Ca1 CA1", "Ca C"),
        ("'Ca O'", "Ca1 CA2", "Ca Ca"),
        ("'C Ca O3'", "CA1 C1 O1", "Ca C O"),
        ("'C2 O'", "CL1 C2 O1", "C C O"),
    ],
)
def test_the_formula_tells_the_elements_of_labels_in_capitals(tmp_path, formula, labels, expected):
    rows = "\n".join(f"{label} 0.{index} 0 0" for index, label in enumerate(labels.split()))
    structure, warned = read(tmp_path, "a.cif", cif_file(rows, f"_chemical_formula_sum {formula}"))
    assert (symbols(structure), warned) == (expected, "")


def test_without_a_formula_the_bonds_tell_the_elements(tmp_path):
    rows = "CU1 0.5 0.5 0.5\nO1 0.5 0.5 0.89\nCA1 0.5 0.5 0.14"  # the carbon is bonded across the cell's face
    assert symbols(read(tmp_path, "a.cif", cif_file(rows))[0]) == "Cu O C"


def diamond(tags, row="Si 0.125 0.125 0.125", columns="label"):
    return cif_file(row, f"_symmetry_space_group_name_H-M 'F d -3 m'\n{tags}", columns)


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        (diamond("_chemical_formula_sum Si\n_cell_formula_units_Z 8"), 2),
        (diamond("_chemical_formula_sum Si\n_cell_formula_units_Z 16"), 1),
        (diamond("", "Si 8 0.125 0.125 0.125", "label symmetry_multiplicity"), 2),
        (diamond("_space_group_IT_coordinate_system_code 2"), 2),
    ],
    ids=["8 units", "16 units", "multiplicity", "code"],
)
def test_the_file_may_tell_its_origin(tmp_path, text, origin):
    structure, _ = read(tmp_path, "a.cif", text)
    expected = ase.spacegroup.crystal("Si", [(0.125,) * 3], spacegroup=227, setting=origin, cellpar=5)
    assert places(structure.positions, structure.cell) == places(expected.positions, expected.cell)


def test_the_proportions_of_a_spinel_tell_its_origin(tmp_path):
    rows = "Mg 0.125 0.125 0.125\nAl 0.5 0.5 0.5\nO 0.2624 0.2624 0.2624"
    structure, _ = read(tmp_path, "a.cif", diamond("_chemical_formula_sum 'Al2 Mg O4'", rows))
    assert structure.numbers.tolist() == [12] * 8 + [13] * 16 + [8] * 32


@pytest.mark.parametrize(("angles", "turned"), [((90, 100, 90), [0.9, 0.7, 0.7]), ((90, 90, 100), [0.9, 0.8, 0.8])])
def test_the_cell_tells_the_unique_axis(tmp_path, angles, turned):
    text = cif_file("C1 0.1 0.2 0.3", "_symmetry_space_group_name_H-M 'P 21'", cell=(5, 6, 7, *angles))
    structure, _ = read(tmp_path, "a.cif", text)
    assert places(structure.positions, structure.cell) == [[0.1, 0.2, 0.3], turned]


def test_the_cell_tells_the_axes_of_a_rhombohedral_group_given_by_number(tmp_path):
    text = cif_file("Bi 0.2 0.2 0.2", "_space_group_IT_number 166", cell=(5, 5, 5, 57, 57, 57))
    structure, _ = read(tmp_path, "a.cif", text)
    assert places(structure.positions, structure.cell) == [[0.2] * 3, [0.8] * 3]


def test_a_site_that_is_listed_twice_is_one_atom(tmp_path):
    assert symbols(read(tmp_path, "a.cif", cif_file("C1 0 0 0\nO1 0.5 0 0\nC2 1 0 0"))[0]) == "C O"


def test_a_group_with_two_places_takes_the_likelier(tmp_path):
    text = cif_file("F1A 0.35 0.1 0 0\nF1B 0.65 0.2 0 0\nO ? 0.5 0 0\nH1 0 0.7 0 0", columns="label occupancy")
    structure, warned = read(tmp_path, "a.cif", text)
    assert (symbols(structure), structure.positions[:, 0].tolist(), warned) == ("F O", [1, 2.5], "")


def test_the_first_of_several_frames_is_read(tmp_path):
    text = "data_global\n_journal_year 2000\n" + cif_file("C1 0.2 0 0") + cif_file("C1 0.4 0 0")
    assert read(tmp_path, "a.cif", text)[0].positions.tolist() == [[1, 0, 0]]


def test_the_header_of_cif_2(tmp_path):
    assert symbols(read(tmp_path, "a.cif", "#\\#CIF_2.0\n" + cif_file("C1 0 0 0"))[0]) == "C"


def test_a_large_cell_without_symmetry(tmp_path):
    fractions = np.random.default_rng(0).random((2000, 3))
    atoms = ase.Atoms("CO" * 1000, scaled_positions=fractions, cell=(30, 31, 32, 80, 95, 100), pbc=True)
    atoms.write(tmp_path / "a.cif")
    assert_same(read(tmp_path, "a.cif", None)[0], atoms)


def test_a_molecule_without_a_cell(tmp_path):
    ase.Atoms("CO", [(0, 0, 0), (1.2, 0, 0)]).write(tmp_path / "a.cif")
    structure, _ = read(tmp_path, "a.cif", None)
    assert (symbols(structure), structure.positions[1].tolist(), structure.cell) == ("C O", [1.2, 0, 0], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data_x\n_cell_length_a 5\n", "no atoms"),
        (cif_file("C1 0 0 0\nC2 ? 0 0"), "_atom_site_fract_x is missing, or has a value that is not a number"),
        (cif_file("C1 0 0 0").replace("_cell_length_b 5\n", ""), "_cell_length_b is missing"),
        (cif_file("C1 0 0 0", cell=(5, 5, 0, 90, 90, 90)), "cell has no volume"),
        (cif_file("C1 0 0 0\nC2 0"), "incomplete row"),
        (cif_file("C1 0 0 0\nC2 0.5 0\nC3 0 0.5 0"), "a loop or a number is malformed"),
        (cif_file("C1 0 0 0\nC2 0.5 0 0 0"), "a loop or a number is malformed"),
        (cif_file("C1 N1 0 0 0", columns="label label"), "a loop or a number is malformed"),
        (cif_file("C1 0 0 0", "_symmetry_space_group_name_H-M 'Q 9'"), "space group 'Q 9' is unknown"),
        (diamond(""), r"'F d -3 m:1' \(16 atoms\) or 'F d -3 m:2' \(8 atoms\)"),
        (diamond("_chemical_formula_sum Si"), "several origins"),
        (cif_file("C1 0.1 0.2 0.3", "_space_group_IT_number 85"), "'P 4/n:1' .* or 'P 4/n:2'"),
        (cif_file("C1 0 0 0", "_space_group_IT_number 225", cell=(5, 6, 7, 90, 90, 90)), "shape of space group"),
        (cif_file("NA1 0 0 0\nCL1 0.5 0.5 0.5"), "'NA1' may be N or Na"),
        (cif_file("Ti 0.35 0 0 0\nZr 0.65 0 0 0", columns="label occupancy"), "site 'Ti' has an occupancy of 0.35"),
        (cif_file("F1 0.5 0 0 0\nF2 0.5 0.1 0 0", columns="label occupancy"), "disordered"),
        (cif_file("Fe 0.9 0 0 0\nO 1 0.5 0 0", columns="label occupancy"), "disordered"),
        (cif_file("Ti 0 0 0\nZr 0 0 0"), "'Ti' and 'Zr' are two elements at one place"),
        (cif_file("C1 0 0 0") + cif_file("N1 0 0 0").replace("data_x", "data_y"), r"2 structures \(data_x, data_y"),
        (cif_file("Q1 0 0 0"), "element of site 'Q1'"),
        (cif_file("0 0 0", columns=""), "neither _atom_site_type_symbol nor _atom_site_label"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*a.cif: .*{cause}"):
        read(tmp_path, "a.cif", text)
