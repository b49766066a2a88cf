"""What the searches ask of a GPU, counted in lockstep: instructions, sectors, launches, sorts and host waits."""

import collections
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import warp as wp
from torch.utils._python_dispatch import TorchDispatchMode

from gpulab import BallQuery, NeighborList, PointIndex, ball_pairs, ball_query, neighbor_list
from gpulab import workbook as wb
from gpulab.benchmarks.ball_query import CAR, small_car, uniform
from gpulab.benchmarks.neighbor_list import SOLVATED, counted_systems, tiled
from gpulab.layers.ball_query.op import ball_pairs_op, ball_query_op, indexed_query_op
from gpulab.layers.neighbor_list import count
from gpulab.layers.neighbor_list.build import build_search
from gpulab.layers.neighbor_list.op import neighbor_list_op
from gpulab.layers.neighbor_list.parse import parse_call
from gpulab.short.ball_query import ball_query as short_ball_query
from gpulab.short.neighbor_list import neighbor_list as short_neighbor_list
from tests.helpers import ROOT, rand, real_data

pytestmark = pytest.mark.usefixtures("cuda_compiler")


def recorded_work(workload, peer):
    (work,) = (
        work
        for work in wb.load_results(ROOT / "data/results/counted-gpu-work.json").counted
        if work.workload == f"counted, {workload}" and work.name.startswith(peer)
    )
    return work.counts["instructions"], work.counts["load_sectors"] + work.counts["store_sectors"]


def counted_work(function):
    with wb.lockstep(check=False) as run:
        function()
    return run.total.instructions, run.total.load_sectors + run.total.store_sectors


@pytest.mark.parametrize("name", ["uniform", "car"])
def test_the_ball_query_against_physicsnemo(name):
    problem = uniform(2**14) if name == "uniform" else real_data(CAR) and small_car()
    their_instructions, their_sectors = recorded_work(f"small {name}, any", "PhysicsNeMo")
    instructions, sectors = counted_work(partial(ball_query, *problem, select="any"))
    assert instructions <= their_instructions / 2 and sectors <= their_sectors / 2
    assert counted_work(partial(ball_query, *problem))[0] <= 1.25 * their_instructions


def test_the_neighbor_list_against_nvalchemi():
    positions = wb.read_structure(real_data("molecules/dhfr.pdb")).positions
    their_instructions, their_sectors = recorded_work("DHFR, periodic", "nvalchemi")
    instructions, sectors = counted_work(partial(neighbor_list, positions, 5.0, cell=62.23 * torch.eye(3)))
    assert instructions <= their_instructions and sectors <= their_sectors


MOST_FOR_EACH_ATOM = {  # instructions and sectors
    "ALA2": (200, 175),
    "ALA2, periodic": (320, 175),
    "silicon, 64 atoms": (420, 330),
    "silicon, 64 atoms x 64": (560, 330),
    "DHFR, periodic": (470, 320),
    "solvated DHFR": (720, 460),
}


def work_for_each_atom(positions, cell, batch):
    with wb.lockstep(check=False) as run:
        neighbor_list(positions, 5.0, cell=cell, batch=batch)
    total = run.total
    counts = total.instructions, total.load_sectors + total.store_sectors, total.float64_instructions
    return [work / len(positions) for work in counts]


@pytest.mark.parametrize("name", MOST_FOR_EACH_ATOM)
def test_the_neighbor_lists_work_for_each_atom(name):
    real_data(SOLVATED)
    instructions, sectors, float64 = work_for_each_atom(*counted_systems()[name])
    most_instructions, most_sectors = MOST_FOR_EACH_ATOM[name]
    assert instructions <= most_instructions and sectors <= most_sectors and float64 < 10


def test_the_work_for_each_atom_does_not_grow_with_their_number(monkeypatch):
    """Lockstep would take minutes over 636,066 atoms. So the CPU sizes their scratch memory, and one tile gets that."""
    box = wb.read_structure(real_data(SOLVATED))
    _, positions, cell, *_ = tiled(box, (3, 3, 3))
    call = parse_call(positions, cell, None, None, 5.0, False, None, False, None, "raise")
    count.count_pairs(call, search := build_search(call))
    monkeypatch.setattr(count, "rows_to_save", lambda *given: search.saved_rows)
    assert work_for_each_atom(box.positions, box.cell, None)[0] <= MOST_FOR_EACH_ATOM["solvated DHFR"][0]


OP_BODIES = {op._name: op for op in (ball_query_op, indexed_query_op, ball_pairs_op, neighbor_list_op)}
WAITING_OPS = ("_local_scalar_dense", "nonzero", "equal", "_unique2", "bincount", "masked_select", "repeat_interleave")


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        self.counts[name] += 1
        if name in OP_BODIES:  # a mode does not see inside a custom op by itself
            with self:
                return OP_BODIES[name]._init_fn(*args)
        return function(*args, **(kwargs or {}))


def launches_sorts_and_waits(function):
    calls = TorchCalls()

    def reading(method):
        def counted(tensor, *args, **kwargs):
            calls.counts["read"] += 1
            return method(tensor, *args, **kwargs)

        return counted

    with pytest.MonkeyPatch.context() as patch, wb.lockstep(check=False) as run, calls:
        patch.setattr("gpulab.layers.neighbor_list.holds_real_values", lambda *values: True)
        for name in ("numpy", "tolist"):
            patch.setattr(torch.Tensor, name, reading(getattr(torch.Tensor, name)))
        function()
    return run.total.launches, calls.counts["sort"], sum(calls.counts[name] for name in ("read", *WAITING_OPS))


POINTS, BATCH, CELL = rand(20_000, 3), torch.arange(20_000) // 20, torch.eye(3)
BATCHES = {"points_batch": BATCH, "queries_batch": BATCH}
CALLS = {  # and their launches, sorts and host waits
    "any": (partial(ball_query, POINTS, POINTS, 0.01, 2, select="any"), (4, 2, 0)),
    "any, batched": (partial(ball_query, POINTS, POINTS, 0.01, 2, select="any", **BATCHES), (4, 2, 0)),
    "nearest": (partial(ball_query, POINTS, POINTS, 0.01, 2), (7, 2, 0)),
    "nearest, batched": (partial(ball_query, POINTS, POINTS, 0.01, 2, **BATCHES), (7, 3, 0)),
    "module": (partial(BallQuery(0.01, 2, "any"), POINTS, POINTS), (4, 2, 0)),
    "pairs": (partial(ball_pairs, POINTS, POINTS, 0.01, **BATCHES), (5, 2, 1)),
    "atoms": (partial(neighbor_list, POINTS, 0.01, cell=CELL), (6, 1, 1)),
    "atoms, batched": (partial(neighbor_list, POINTS, 0.1, cell=CELL, batch=BATCH), (6, 1, 1)),
    "atoms, fixed shape": (partial(neighbor_list, POINTS, 0.01, cell=CELL, batch=BATCH, max_pairs=9000), (7, 1, 0)),
    "molecule": (partial(neighbor_list, POINTS[:22], 0.5), (2, 0, 1)),
    "small crystal": (partial(neighbor_list, POINTS[:64], 0.6, cell=CELL), (2, 0, 1)),
    "molecule, fixed shape": (partial(neighbor_list, POINTS[:22], 0.5, max_pairs=999), (3, 0, 0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_launches_sorts_and_host_waits(name):
    function, expected = CALLS[name]
    assert launches_sorts_and_waits(function) == expected


def test_a_step_within_the_skin_sorts_nothing_and_waits_once():
    step = partial(NeighborList(0.03, skin=0.01), POINTS[:3000], CELL)
    with wb.lockstep(check=False):
        step()
    assert launches_sorts_and_waits(step) == (3, 0, 1)


@pytest.mark.parametrize("select", ["any", "nearest"])
def test_an_index_builds_nothing_twice(select):
    search = partial(ball_query, PointIndex(POINTS), POINTS[:99], 0.05, 4, select=select)
    search()
    launches, _, waits = launches_sorts_and_waits(search)
    assert launches <= 2 and waits == 0  # one launch sorts the queries, and one searches


def test_padded_slots_spread_their_gradients_over_the_rows():
    class MostToOneRow(TorchDispatchMode):
        most = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.split(".")[0] in ("index_add", "scatter_add"):
                self.most.append(int(args[2].view(len(args[2]), -1)[:, 0].bincount().max()))
            return function(*args, **(kwargs or {}))

    points = rand(500, 3).requires_grad_()
    padded = BallQuery(0.01, 20)(points, points), neighbor_list(points, 0.01, max_pairs=10_000)
    with MostToOneRow() as mode:
        sum(result.distances.sum() for result in padded).backward()
    assert len(mode.most) == 3 and max(mode.most) < 30  # of 10,000 slots, nearly all of them unused


def test_no_block_is_so_small_that_it_idles_half_of_a_t4(monkeypatch):
    """One of its processors holds 16 blocks, and 1,024 threads."""
    monkeypatch.setattr("gpulab.layers.search.launch.recorded", threading.local())
    monkeypatch.setattr(wp, "launch", launch := mock.Mock(wraps=wp.launch))
    with wb.lockstep(check=False):
        for search in (ball_query, short_ball_query):
            search(POINTS[:300], POINTS[:300], 0.1, 4)
        for search in (neighbor_list, short_neighbor_list):
            search(POINTS[:300], 0.1, cell=CELL)
    assert 16 * min(call.kwargs["block_dim"] for call in launch.call_args_list) >= 1024
