import collections
import hashlib
import http.server
import threading

import ase.data
import pytest
import torch

from gpulab.commands.cli import main
from gpulab.workbook import read_structure
from gpulab.workbook.data import structures
from tests.helpers import real_data
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy


def formula(structure):
    return dict(collections.Counter(ase.data.chemical_symbols[number] for number in structure.numbers))


STRUCTURES = {
    ".pdb": """CRYST1   10.000   11.000   12.000  90.00  90.00  90.00 P 1           1
ATOM      1  CA ASER A   1       1.000   2.000   3.000  0.50  0.00
ATOM      2  CA BSER A   1       1.100   2.000   3.000  0.50  0.00
ATOM      3 HO2' URA A   2       4.000   5.000   6.000  1.00  0.00          HO
HETATM    4 CA    CA A   3      -7.000   8.000   9.000  1.00  0.00
END
""",
    ".xyz": '3\nLattice="10 0 0 0 11 0 0 0 12" pbc="T T T"\nC 1 2 3\nH 4 5 6\nCa -7 8 9\n',
    ".cif": "data_x\n"
    + "".join(f"_cell.length_{axis} {side}\n" for axis, side in zip("abc", (10, 11, 12), strict=True))
    + "".join(f"_cell.angle_{angle} 90\n" for angle in ("alpha", "beta", "gamma"))
    + "loop_\n"
    + "".join(
        f"_atom_site.{key}\n"
        for key in [
            "id",
            "type_symbol",
            "label_atom_id",
            "label_alt_id",
            "label_comp_id",
            "label_asym_id",
            "auth_seq_id",
            "Cartn_x",
            "Cartn_y",
            "Cartn_z",
        ]
    )
    + "1 C CA . SER A 1 1 2 3\n2 H HO . URA A 2 4 5 6\n3 CA CA . CA A 3 -7 8 9\n",
}


@pytest.mark.parametrize("suffix", STRUCTURES)
@pytest.mark.parametrize("how", SAVED_AS)
def test_structures_as_people_save_them(tmp_path, suffix, how):
    structure = read_structure(awkward_copy(tmp_path, suffix, STRUCTURES[suffix].encode(), how))
    assert structure.numbers.tolist() == [6, 1, 20]
    assert structure.positions.tolist() == [[1, 2, 3], [4, 5, 6], [-7, 8, 9]]
    torch.testing.assert_close(structure.cell, torch.tensor([10.0, 11, 12]).diag())


REAL = {  # atoms, periodic, part of the formula
    "molecules/alanine_dipeptide.pdb": (22, False, {"C": 6, "H": 12, "N": 2, "O": 2}),
    "molecules/testosterone.pdb": (49, False, {"C": 19, "H": 28, "O": 2}),
    "molecules/chignolin.pdb": (166, False, {}),
    "molecules/dhfr.pdb": (2489, False, {"C": 805, "N": 216, "S": 7}),
    "molecules/factorIX.pdb": (5807, False, {"Hg": 0, "He": 0, "Ne": 0, "Cd": 0}),
    "molecules/stmv.pdb": (30327, False, {"Ho": 0}),
    "periodic/5dfr_solv-cube_equil.pdb": (23558, True, {"C": 805, "H": 15267, "N": 216, "O": 7263, "S": 7}),
    "periodic/carbon.xyz": (4, True, {"C": 4}),
    "periodic/diamond.xyz": (8, True, {"C": 8}),
    "periodic/Cd2I4O12.xyz": (18, True, {"Cd": 2, "I": 4, "O": 12}),
}


@pytest.mark.parametrize("name", REAL)
def test_real_structures(name):
    atoms, periodic, elements = REAL[name]
    structure = read_structure(real_data(name))
    assert (len(structure.numbers), structure.cell is not None) == (atoms, periodic)
    assert {element: formula(structure).get(element, 0) for element in elements} == elements


@pytest.mark.parametrize("name", ["test", "tip3p"])
def test_bundled_structures_match_openmm(name):
    from openmm import app

    atoms = app.PDBFile(f"{app.__path__[0]}/data/{name}.pdb").topology.atoms()
    assert structures.bundled_structure(name).numbers.tolist() == [atom.element.atomic_number for atom in atoms]


@pytest.mark.parametrize("fault", ["corrupt", "interrupted"])
def test_fetch_keeps_only_whole_files(tmp_path, monkeypatch, capsys, fault):
    content, served = STRUCTURES[".pdb"].encode(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if len(served) > 1 else content.lower() if fault == "corrupt" else content[:9])

    monkeypatch.setattr(structures, "PUBLISHED", {"X": ("x.pdb", hashlib.sha256(content).hexdigest())})
    monkeypatch.setenv("GPULAB_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            fetch = ["data", "fetch", "--source", f"http://127.0.0.1:{server.server_port}/"]
            assert main(fetch) == 1 and "x.pdb" in capsys.readouterr().err.splitlines()[-1]
            assert list((tmp_path / "molecules").iterdir()) == []
            assert [main(fetch), main(fetch), len(served)] == [0, 0, 2]
        finally:
            server.shutdown()
    assert list(structures.benchmark_molecules()) == ["X"]


@pytest.mark.parametrize("text", ["99999999999\n\nC 0 0 1\n", "1\nProperties=species:S:1:coords:R:3\nC 0 0 1\n"])
def test_xyz_files_that_ase_would_misread(tmp_path, text):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ValueError, match="cut short|no pos"):
        read_structure(tmp_path / "a.xyz")


@pytest.mark.parametrize("name", ["molecules/stmv.pdb", "periodic/5dfr_solv-cube_equil.pdb"])
def test_hetatm_records_get_the_same_elements(tmp_path, name):
    (tmp_path / "het.pdb").write_text(real_data(name).read_text().replace("ATOM  ", "HETATM"))
    assert formula(read_structure(tmp_path / "het.pdb")) == formula(read_structure(real_data(name)))
