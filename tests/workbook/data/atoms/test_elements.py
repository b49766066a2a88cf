"""Names that fit two elements get the right one, or an error that names the atom."""

import ase.build
import numpy as np
import pytest

from gpulab.workbook import read_structure
from tests.workbook.data.atoms.written import FILES, gro_file, pdb_file, read, symbols

WRITERS = {"a.pdb": pdb_file, "a.gro": gro_file}


def chain(residue, text):
    """From names with the lengths of the bonds between them, as in "C1 1.8 CL1"."""
    words = text.split()
    places = np.cumsum([0, *map(float, words[1::2])])
    return [(f" {name}"[-4:], residue, (x, 0, 0)) for name, x in zip(words[::2], places, strict=True)]


@pytest.mark.parametrize(("name", "expected"), [("charmm_CL.gro", "C H H H C O"), ("digit_in_name.gro", "C C C S F")])
def test_carbons_that_are_named_like_halogens(name, expected):
    assert symbols(read_structure(FILES / name)) == expected


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize(
    ("residue", "atoms", "expected"),
    [
        ("MOF", "CU1 1.95 O1 1.26 CA", "Cu O C"),
        ("SLAB", "PT 2.77 PT", "Pt Pt"),
        ("SLAB", "PD1 2.75 NI1 2.5 CO1", "Pd Ni Co"),
        ("LIG", "CU1 1.53 CO1 1.23 O1", "C C O"),
        ("LIG", "C1 1.74 CL1", "C Cl"),
        ("LIG", "C1 1.74 CL1A", "C Cl"),
        ("LIG", "C1 1.9 BRA", "C Br"),
        ("PCL", "O1 1.44 CL 1.44 O2", "O Cl O"),
        ("HEM", "CA 1.38 NA 2.0 FE 1.75 C1", "C N Fe C"),
        ("ATP", "PA 1.6 O3A 1.6 PB", "P O P"),
        ("CO3", "CO 1.28 O1", "C O"),
        ("LIG", "C1 1.82 SG 1.34 Hs", "C S H"),
        ("LIG", "NE 1.01 HE", "N H"),
        ("SALT", "SOD 2.8 CLA 3.1 POT", "Na Cl K"),
        ("NAD", "C7N 1.33 N7N 1.0 N71N", "C N H"),
        ("OX", "DY 2.3 O1", "Dy O"),
        ("HIE", "CA 3.8 CA", "C C"),
    ],
)
def test_the_bonds_decide(tmp_path, file, residue, atoms, expected):
    structure, warned = read(tmp_path, file, WRITERS[file](chain(residue, atoms)))
    assert (symbols(structure), warned) == (expected, "")


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize(
    ("residue", "atoms", "cause"),
    [
        ("MIN", "CA1 2.36 O1", "'CA1' in residue 'MIN' may be C or Ca"),
        ("NACL", "NA 2.8 CL", "'NA' in residue 'NACL' may be N or Na"),
        ("MOF", "HF1 2.1 O1", "'HF1' in residue 'MOF' may be H or Hf"),
        ("LIG", "PT 1.85 C1", "'PT' in residue 'LIG' may be P or Pt"),
        ("RING", "SC1 2.7 SC2", "'SC1' in residue 'RING' may be S or Sc"),
    ],
)
def test_a_name_that_stays_in_doubt_is_refused(tmp_path, file, residue, atoms, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, file, WRITERS[file](chain(residue, atoms)))


def test_a_bond_may_cross_the_box(tmp_path):
    atoms = [("CU", "LIG", (9.5, 5, 5)), ("O1", "LIG", (0.9, 5, 5))]
    assert symbols(read(tmp_path, "a.gro", gro_file(atoms))[0]) == "C O"


@pytest.mark.parametrize(
    ("residue", "atoms", "stated", "expected"),
    [
        ("ALA", "N 1.46 CA", "N CA", "N C"),
        ("LIG", "C1 1.5 CD1 1.47 NE", "C CD NE", "C C N"),
        ("MOF", "HF1 2.1 O1 2.3 CA1", "HF O CA", "Hf O Ca"),
    ],
)
def test_an_element_column_that_may_be_copied_from_the_names(tmp_path, residue, atoms, stated, expected):
    rows = [(*atom, element) for atom, element in zip(chain(residue, atoms), stated.split(), strict=True)]
    assert symbols(read(tmp_path, "a.pdb", pdb_file(rows))[0]) == expected


@pytest.mark.parametrize(("atoms", "expected"), [("N 1.46 CA 1.52 C", "N C C"), ("CA 2.4 O 2.4 NA", "Ca O Na")])
def test_names_in_an_xyz_file(tmp_path, atoms, expected):
    rows = "".join(f"{name} {x} 0 0\n" for name, _, (x, *_) in chain("", atoms))
    assert symbols(read(tmp_path, "a.xyz", f"3\n\n{rows}")[0]) == expected


@pytest.mark.parametrize("letter", "ADEILOSTU")
@pytest.mark.parametrize("name", ["CH3CONH2", "C4H4S", "C5H5N", "CH3CH2SH", "CH3ONO"])
def test_real_molecules_keep_their_elements_whatever_letter_follows_the_symbol(tmp_path, name, letter):
    molecule = ase.build.molecule(name)
    # A sulfur's bonds are too like those of selenium and silicon to overturn SE and SI.
    atoms = [(atom.symbol + ("G" if atom.symbol == "S" else letter), "LIG", atom.position) for atom in molecule]
    assert read(tmp_path, "a.gro", gro_file(atoms))[0].numbers.tolist() == molecule.numbers.tolist()
