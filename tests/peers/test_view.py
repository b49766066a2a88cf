import importlib.util

import pytest

from tests.helpers import run_python
from tests.peers.view import FOLDER

IMPORT_AND_LEAVE = """
import importlib.metadata, importlib.util, os, sys
import torch, warp
from tests.peers.view import peers_in_view

def state():
    return dict(os.environ), list(sys.path), warp.config.log_level, torch._functorch.vmap._unwrap_batched

import torch._dynamo  # sets variables of its own
before = state()
with peers_in_view():
    import importlib_metadata, mace, physicsnemo, tensordict.nn
    assert all(old != new for old, new in zip(before, state()))
assert state() == before
assert importlib.metadata.version("torch")

import torch_geometric.typing
assert not torch_geometric.typing.WITH_TORCH_SCATTER
assert not any(importlib.util.find_spec(name) for name in ["mace", "physicsnemo", "timm", "torch_scatter"])
with peers_in_view():
    assert importlib.import_module("mace") is mace
"""


def test_the_peers_leave_no_trace():
    if not FOLDER.exists() or any(map(importlib.util.find_spec, ["mace", "physicsnemo", "torch_scatter"])):
        pytest.skip("needs the peers that `make test` installs, and no other copy of them")
    run_python(IMPORT_AND_LEAVE)
