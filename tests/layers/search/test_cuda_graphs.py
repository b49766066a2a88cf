"""Capturing the layers and models in CUDA graphs, by hand and with `torch.compile(mode="reduce-overhead")`."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx.experimental.proxy_tensor import make_fx

from gpulab import BallQuery, NeighborList, PointIndex, ball_query, neighbor_list
from gpulab.models import MeshGraphNet, SchNet
from gpulab.workbook import check_ball_query, check_close, check_neighbors, check_periodic_neighbors
from tests.helpers import rand, replayed

CALLS = 4  # torch warms up, records, and then replays
HOST_FORMS = {
    "list": torch.Tensor.tolist,
    "array": torch.Tensor.numpy,
    "tensor": torch.clone,
    "integers": torch.Tensor.int,
}


@pytest.mark.parametrize("form", HOST_FORMS)
@pytest.mark.parametrize("shape", [(), (3,), (30, 3)])
def test_pbc_from_the_host_can_be_captured(cuda, form, shape):
    """The flags of 30 systems take more than one word."""
    flags = rand(*shape, seed=2) < 0.6 if shape else torch.tensor(True)
    pbc, batch = HOST_FORMS[form](flags), torch.arange(30, device=cuda).repeat_interleave(2)
    positions, cell = rand(60, 3, device=cuda), torch.eye(3, device=cuda)
    layer = NeighborList(1.1, max_pairs=2000)
    result = replayed(lambda: layer(positions, cell, pbc, batch), [positions], [rand(60, 3, seed=1)])
    for system, axes in enumerate(flags.expand(30, 3).tolist()):
        here = result.edge_index[0] // 2 == system
        atoms = positions[batch == system]
        check_periodic_neighbors(result.edge_index[:, here] - 2 * system, result.shifts[here], atoms, 1.1, cell, axes)


@pytest.mark.parametrize("select", ["nearest", "first", "any"])
@pytest.mark.parametrize("indexed", [False, True])
def test_reduce_overhead_with_a_ball_query(cuda, select, indexed):
    torch.compiler.reset()
    search = torch.compile(BallQuery(0.2, 5, select), mode="reduce-overhead", fullgraph=True)
    for cloud in range(2):
        points = rand(900, 3, seed=cloud, device=cuda)
        searched = PointIndex(points) if indexed else points
        for call in range(CALLS):
            queries = rand(40, 3, seed=9 + call, device=cuda)
            check_ball_query(search(searched, queries).indices, points, queries, 0.2, select=select)


def test_inductor_keeps_only_an_index_out_of_its_graphs():
    def is_left_out(points):
        graph = make_fx(lambda queries: ball_query(points, queries, 0.2, 5).indices)(rand(4, 3))
        return get_first_incompatible_cudagraph_node(graph) is not None

    assert is_left_out(PointIndex(rand(90, 3))) and not is_left_out(rand(90, 3))


def test_reduce_overhead_with_a_neighbor_list(cuda):
    search, cell = torch.compile(neighbor_list, mode="reduce-overhead", fullgraph=True), torch.eye(3, device=cuda)
    for call in range(CALLS):
        positions = rand(500, 3, seed=call, device=cuda)
        result = search(positions, 0.1, cell=cell, pbc=(True, True, True), max_pairs=4000)
        check_neighbors(result.edge_index[:, : result.num_pairs], positions, 0.1, box=[1.0, 1.0, 1.0])


def mesh(seed, device):
    return rand(20, 4, seed=seed, device=device), rand(90, 3, device=device), (20 * rand(2, 90, device=device)).long()


def molecule(seed, device):
    return torch.ones(12, dtype=torch.int64, device=device), 4 * rand(12, 3, seed=seed, device=device)


MODELS = {
    "MeshGraphNet": (lambda: MeshGraphNet(4, 3, 2, hidden=8, layers=2), mesh),
    "SchNet": (lambda: SchNet(8, 2, 4, 3.0, NeighborList(3.0, max_pairs=132)), molecule),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_in_a_graph_equals_itself_on_the_cpu(cuda, name):
    make, inputs = MODELS[name]
    model = make()
    expected = [model(*inputs(call, "cpu")) for call in range(CALLS)]
    compiled, static = torch.compile(model.to(cuda), mode="reduce-overhead", fullgraph=True), inputs(0, cuda)
    for call in range(CALLS):
        check_close(compiled(*inputs(call, cuda)), expected[call], 1e-4)
    check_close(replayed(lambda: model(*static), static, inputs(1, cuda)), expected[1], 1e-4)


@pytest.mark.parametrize("pbc", [np.array([True, False, True]), [[True, False, True]]], ids=["array", "nested list"])
def test_pbc_from_the_host_compiles_as_one_graph(device, pbc):
    positions, cell = rand(9, 3, device=device), torch.eye(3, device=device)
    result = torch.compile(NeighborList(0.8), fullgraph=True, backend="aot_eager")(positions, cell, pbc)
    check_periodic_neighbors(result.edge_index, result.shifts, positions, 0.8, cell, [True, False, True])
