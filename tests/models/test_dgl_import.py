"""Importing DGL leaves no stand-in and no setting behind."""

import os
import sys

import pytest

from gpulab.models.message_passing import import_dgl


def dgl_modules():
    return [name for name in sys.modules if name.split(".")[0] == "dgl"]


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """A package that imports its sampling library as DGL 2.1.0 does, in place of any real one."""
    files = {
        "dgl-2.1.0.dist-info/METADATA": "Name: dgl\nVersion: 2.1.0\n",
        "dgl/__init__.py": "import os\nbackend_name = os.environ['DGLBACKEND']\nfrom . import distributed\n",
        "dgl/distributed.py": "from . import graphbolt as gb\n",
        "dgl/graphbolt.py": "raise FileNotFoundError('Cannot find DGL C++ graphbolt library')\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("DGLBACKEND", raising=False)
    for name in dgl_modules():
        monkeypatch.delitem(sys.modules, name)
    yield tmp_path / "dgl"
    for name in dgl_modules():
        del sys.modules[name]


def test_the_empty_sampling_library_and_the_setting_are_gone_afterwards(version_2):
    dgl = import_dgl.__wrapped__()
    assert dgl.backend_name == "pytorch" and "DGLBACKEND" not in os.environ
    assert sorted(dgl_modules()) == ["dgl", "dgl.distributed"]
    assert not hasattr(dgl, "graphbolt") and not hasattr(dgl.distributed, "gb")
    with pytest.raises(FileNotFoundError, match="graphbolt library"):
        import dgl.graphbolt


def test_a_failed_import_leaves_nothing_either(version_2):
    (version_2 / "distributed.py").write_text("from . import graphbolt as gb\nraise OSError('no libcusparse')")
    with pytest.raises(RuntimeError, match="backend='dgl' cannot run: OSError: no libcusparse.*pip install"):
        import_dgl.__wrapped__()
    assert not dgl_modules() and "DGLBACKEND" not in os.environ


def test_the_users_own_setting_stays(version_2, monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "PyTorch")
    assert import_dgl.__wrapped__().backend_name == os.environ["DGLBACKEND"] == "PyTorch"
