"""The steps in which the devices differ, and what a search leaves behind in Warp."""

import re

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

from gpulab import NeighborList
from gpulab.layers.search.cells import CellList
from gpulab.layers.search.devices import CPU_PATH, CUDA_PATH
from gpulab.layers.search.structs import Struct
from tests.helpers import ROOT, assert_same, rand


@pytest.mark.parametrize("path", [CPU_PATH, CUDA_PATH], ids=["cpu path", "cuda path"])
@given(st.lists(st.integers(0, 9), max_size=40))
def test_both_paths_take_each_step_alike(path, buckets):
    rows = path.count_up(len(buckets), torch.device("cpu"))
    keys = path.sort_keys(torch.tensor(buckets, dtype=torch.int64) << 32 | rows)
    assert [divmod(key, 2**32) for key in keys.tolist()] == sorted(zip(buckets, range(len(buckets)), strict=True))
    assert path.bucket_ends(keys, 10).tolist() == [sum(bucket <= last for bucket in buckets) for last in range(10)]
    assert path.count_each(torch.tensor(buckets, dtype=torch.int64) - 1, 5).tolist() == [
        sum(min(max(bucket - 1, 0), 5) == number for bucket in buckets) for number in range(6)
    ]
    odd = [row for row, bucket in enumerate(buckets) if bucket % 2]
    mask = torch.tensor(buckets, dtype=torch.int64) % 2 == 1
    assert path.count_true(mask) == len(odd) and path.true_rows(mask, 40)[: len(odd)].tolist() == odd
    assert path.equal(mask, mask.clone()) and path.equal(mask, ~mask) == (not buckets)


def test_no_other_file_of_the_searches_asks_for_the_kind_of_device():
    folders = [ROOT / "gpulab/layers" / name for name in ("search", "ball_query", "neighbor_list")]
    files = [file for folder in folders for file in folder.glob("*.py")]
    asking = [file.name for file in files if re.search(r"\.type [!=]=|\.is_cuda|running_lockstep", file.read_text())]
    assert asking == ["devices.py"]


def test_a_struct_keeps_what_warp_points_at():
    cells = Struct(CellList(), ends=torch.arange(2000, dtype=torch.int32)[::2])  # its copy has no other owner
    torch.zeros(1000, dtype=torch.int32)  # would take that memory, were it free
    np.testing.assert_array_equal(cells.instance.ends.numpy(), np.arange(0, 2000, 2))
    assert cells.ends.data_ptr() == cells.instance.ends.ptr
    assert vars(cells.instance.ends).keys() <= vars(wp.zeros(1, device="cpu")).keys() | {"_memory_kind"}
    with pytest.raises(RuntimeError, match="does not exist end"):
        cells.end = 0


def test_a_skin_with_a_fixed_shape_compiles_and_keeps_its_order(every_build):
    positions = rand(150, 3, device=every_build)
    layer = NeighborList(0.2, skin=0.1, max_pairs=2000)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(positions)
    for _ in range(2):  # only the second call filters the candidates
        assert_same(compiled, layer(positions))
    distances = torch.cdist(positions.double(), positions.double())
    assert compiled.num_pairs == (distances < 0.2).sum() - 150
