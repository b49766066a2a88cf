"""Calls with a fixed shape refuse what the others do. On the CUDA path, the device asserts in place of the host."""

import contextlib
import math

import pytest
import torch

from gpulab import NeighborList, PointIndex, ball_query, neighbor_list
from gpulab import workbook as wb
from tests.helpers import rand, run_python

LINE = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0]])


@pytest.fixture(params=["cpu", "lockstep"])
def refused(request):
    """Not on a real GPU, which a failed assertion would end for all the other tests."""
    on_cuda_path = request.param == "lockstep"
    if on_cuda_path:
        request.getfixturevalue("cuda_compiler")
    with wb.lockstep() if on_cuda_path else contextlib.nullcontext():
        yield lambda match: pytest.raises(RuntimeError if on_cuda_path else ValueError, match=match)


def with_entry(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-2] = value
    return tensor


@pytest.mark.parametrize("options", [{}, {"pad_index": 3}, {"skin": 0.5}], ids=str)
@pytest.mark.parametrize("cell", [None, 10 * torch.eye(3)], ids=["molecule", "crystal"])
def test_an_overflow_is_an_error_unless_nan_is_asked_for(refused, cell, options):
    with refused("pairs do not fit in max_pairs=5.*on_overflow='nan'"):
        NeighborList(3, max_pairs=5, **options)(LINE, cell)
    cut = NeighborList(3, max_pairs=5, on_overflow="nan", **options)(LINE, cell)
    assert cut.num_pairs == 6 and cut.distances.isnan().all()
    assert (1 / NeighborList(3, max_pairs=int(cut.num_pairs), **options)(LINE, cell).distances).sum() == 5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
def test_a_compiled_or_saved_overflow_is_an_error(refused):
    layer, sparse = NeighborList(3, max_pairs=5), (2 * LINE,)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for saved in (compiled, torch.export.export(layer, sparse).module(), torch.jit.trace(layer, sparse)):
        assert saved(*sparse)[-1] == 4
        with pytest.raises((ValueError, RuntimeError), match="pairs do not fit"):
            saved(LINE)


CELL = torch.eye(3)
FAULTS = {
    "NaN atom": (lambda x: {"positions": with_entry(x, math.nan)}, "finite"),
    "infinite atom in a cell": (lambda x: {"positions": with_entry(x, math.inf), "cell": CELL}, "finite"),
    "far atom": (lambda x: {"positions": with_entry(x, 1e12), "cell": CELL}, "within"),
    "singular cell": (lambda x: {"cell": 0 * CELL}, "singular"),
    "NaN cell": (lambda x: {"cell": math.nan * CELL}, "finite"),
    "tiny cell": (lambda x: {"cell": 1e-6 * CELL}, "limit"),
    "negative batch": (lambda x: {"batch": with_entry(torch.zeros(len(x)).long(), -1)}, "negative"),
    "batch without a cell": (lambda x: {"cell": CELL[None], "batch": torch.arange(len(x)) % 2}, "batch"),
}


@pytest.mark.parametrize("on_overflow", ["raise", "nan"])
@pytest.mark.parametrize("atoms", [5, 300])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_neighbor_lists_bad_values(refused, fault, atoms, on_overflow):
    change, message = FAULTS[fault]
    arguments = {"positions": (positions := rand(atoms, 3)), **change(positions)}
    with refused(message):
        neighbor_list(**arguments, cutoff=0.1, max_pairs=9000, on_overflow=on_overflow)


def test_cell_lengths_in_place_of_pbc_are_refused_where_they_cannot_be_read():
    compiled = torch.compile(NeighborList(0.5, max_pairs=99), fullgraph=True, backend="aot_eager")
    assert compiled(LINE, 5 * CELL, torch.tensor([1, 1, 0])).num_pairs == 0
    with pytest.raises(RuntimeError, match="pbc must hold only 0 and 1"):
        compiled(LINE, 5 * CELL, torch.tensor([5, 5, 5]))


@pytest.mark.parametrize("wrap", [PointIndex, lambda points: points], ids=["index", "plain"])
@pytest.mark.parametrize("select", ["nearest", "any"])
def test_the_ball_querys_bad_values(refused, select, wrap):
    good, batch = rand(300, 3), torch.zeros(300, dtype=torch.int64)
    for value in (math.nan, math.inf, -math.inf):
        with refused("points must be finite"):
            ball_query(wrap(with_entry(good, value)), good, 0.1, 4, select=select)
        with refused("queries must be finite"):
            ball_query(wrap(good), with_entry(good, value), 0.1, 4, select=select)
    for name in ("points_batch", "queries_batch"):
        batches = {"points_batch": batch, "queries_batch": batch, name: with_entry(batch, -1)}
        with refused(f"{name} must not be negative"):
            ball_query(good, good, 0.1, 4, select=select, **batches)
    for name in ("points_lengths", "queries_lengths"):
        for length in (-1, 301):
            with refused(f"{name} must be from 0 to the padded size, 300"):
                ball_query(wrap(good[None]), good[None], 0.1, 4, select=select, **{name: torch.tensor([length])})


OVERFLOW_ON_A_GPU = """
import torch
from gpulab import neighbor_list

positions = torch.rand(3, 3, device="cuda")
print(neighbor_list(positions, 3, max_pairs=6).num_pairs.item())
try:
    print(neighbor_list(positions, 3, max_pairs=5).num_pairs.item())
except RuntimeError as error:
    print("refused" if "assert" in str(error) or "do not fit" in str(error) else error)
"""


def test_a_gpu_asserts(cuda):
    assert run_python(OVERFLOW_ON_A_GPU).split() == ["6", "refused"]
