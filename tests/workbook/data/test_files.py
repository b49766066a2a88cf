"""What holds for every reader, whatever the format."""

import gzip
import re
import traceback
from functools import partial

import pytest

from gpulab.workbook import read_fields, read_mesh, read_points, read_structure
from tests.helpers import ROOT
from tests.workbook.data.mesh_edges import saved

TRIANGLE = b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


@pytest.mark.parametrize("read", [read_points, read_mesh, partial(read_fields, names=["p"]), read_structure])
@pytest.mark.parametrize("name, folder", [("case.vtu", ""), ("runs/1/case.pdb", "runs/1"), ("case", "")])
def test_a_missing_file_gives_one_error_that_names_the_folder(tmp_path, monkeypatch, read, name, folder):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError) as caught:
        read(name)
    assert str(caught.value) == f"Cannot read {name}: there is no such file in {tmp_path.resolve() / folder}"
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.obj", b"", "the file is empty"),
        ("a.obj.gz", gzip.compress(b""), "the file is empty"),
        ("a.obj.gz", gzip.compress(TRIANGLE)[:-9], "gzip stream is damaged or cut short"),
        ("a.step", TRIANGLE, "must end in one of .stl, .obj"),
        *[(f"a{suffix}", b"\xef\xbb\xbf \r\n", "the file is empty") for suffix in (".obj", ".vtu", ".msh", ".stl")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{cause}"):
        read_mesh(saved(tmp_path, name, content))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="it is a folder"):
        read_mesh(tmp_path)


@pytest.mark.parametrize(
    "name, content", [("a.obj", "# Flügel, skip this\n".encode("latin-1") + TRIANGLE), ("unzipped.obj.gz", TRIANGLE)]
)
def test_a_stray_byte_or_a_stale_name_changes_nothing(tmp_path, name, content):
    path = saved(tmp_path, name, content)
    assert read_points(path).tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert path.read_bytes() == content


def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    import ase
    import meshio

    points = [[0.0, 0, 0], [1, 0, 0], [0, 1, 1]]
    case = meshio.Mesh(points, [("triangle", [[0, 1, 2]])], {"p": [1.0, 2, 3], "U": points})
    monkeypatch.chdir(tmp_path)
    case.write("car.stl")
    case.write("case.vtu")
    ase.Atoms("CO", points[:2], cell=(5, 5, 5), pbc=True).write("POSCAR")
    results = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/files.md").read_text(), re.DOTALL)[0], results)
    assert results["fields"]["U"].tolist() == results["mesh"].points.tolist() == points
    assert results["fields"]["p"].shape == (3, 1) and results["points"].shape == (3, 3)
    assert results["numbers"].tolist() == [6, 8]


READERS = dict.fromkeys([".stl", ".obj", ".ply", ".vtu", ".msh", ".su2", ".npy", ".step"], read_points)
READERS |= dict.fromkeys([".pdb", ".cif", ".xyz"], read_structure)


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("content", [b"", b"hello\nworld\n", b"ply\nformat ascii 1.0\n", b"\x1f\x8b cut", None])
def test_an_unreadable_file_is_named(tmp_path, suffix, content):
    path = tmp_path / f"broken{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=rf"Cannot read .*broken\{suffix}: \w+"):
        READERS[suffix](path)
