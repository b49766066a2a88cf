import pytest

from tests.workbook.training.cases import write_case


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """Work in a folder with a.vtu, b.vtu and c.vtu. Gives the points and fields of each."""
    pytest.importorskip("pyvista", reason="needs pyvista to read VTU files")  # a bare GPU machine may lack it
    monkeypatch.chdir(tmp_path)
    return {
        "a": write_case("a.vtu", 0, nodes=80, speed=8.0),
        "b": write_case("b.vtu", 1, nodes=110, speed=12.0),
        "c": write_case("c.vtu", 2, nodes=90, speed=10.0),
    }
