import copy
import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn

from gpulab.models import MeshGraphNet, message_passing
from gpulab.workbook import check_close
from tests.helpers import rand

GRAPHS = {
    "random": (rand(2, 90) * 20).long(),
    "duplicates, loops and isolated nodes": torch.tensor([[0, 0, 0, 3, 5], [1, 1, 1, 3, 0]]),
    "no edges": torch.zeros(2, 0, dtype=torch.int64),
}


def by_definition(model, nodes, edges, edge_index, aggregation="sum"):
    source, destination = edge_index
    incidence = (torch.arange(len(nodes), device=nodes.device)[:, None] == destination).to(nodes.dtype)
    if aggregation == "mean":
        incidence = nn.functional.normalize(incidence, p=1)
    x, e = model.node_encoder(nodes), model.edge_encoder(edges)
    for block in model.blocks:
        e = e + block.edge_mlp(torch.cat([e, x[source], x[destination]], 1))
        x = x + block.node_mlp(torch.cat([incidence @ e, x], 1))
    return model.decoder(x)


def problem(graph, device, dtype=torch.float64, **options):
    torch.manual_seed(0)
    edge_index = GRAPHS[graph].to(device, copy=True)
    features = [
        rand(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((20, 4), (edge_index.shape[1], 3))
    ]
    return MeshGraphNet(4, 3, 2, hidden=8, layers=3, **options).to(device, dtype), *features, edge_index


def test_the_published_size():
    assert sum(parameter.numel() for parameter in MeshGraphNet(6, 3, 3).parameters()) == 2_332_419


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("graph", GRAPHS)
def test_outputs_and_gradients_follow_the_definition(backend, device, graph, low_memory):
    model, *inputs = problem(graph, device, backend=backend, low_memory=low_memory)
    reference = problem(graph, device, norm=nn.LayerNorm)[0]
    model.load_state_dict(reference.state_dict())
    results = []
    for net, output in ((model, model(*inputs)), (reference, by_definition(reference, *inputs))):
        results.append([output, *torch.autograd.grad(output.sin().sum(), [*inputs[:2], *net.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("graph", GRAPHS)
def test_silu_and_mean_follow_the_definition(backend, device, graph, low_memory):
    model, *inputs = problem(
        graph, device, backend=backend, low_memory=low_memory, activation="silu", aggregation="mean"
    )
    reference = problem(graph, device, norm=nn.LayerNorm)[0]
    model.load_state_dict(dict(reference.state_dict()))
    for mlp in reference.modules():
        if isinstance(mlp, nn.Sequential):
            mlp[1] = mlp[3] = nn.SiLU()
    results = []
    for net, output in ((model, model(*inputs)), (reference, by_definition(reference, *inputs, "mean"))):
        results.append([output, *torch.autograd.grad(output.sin().sum(), [*inputs[:2], *net.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("option, value", [("activation", "gelu"), ("aggregation", "max"), ("activation", nn.SiLU())])
def test_an_unknown_choice_is_named(option, value):
    with pytest.raises(ValueError, match=f"{option} must be one of"):
        MeshGraphNet(1, 1, 1, **{option: value})


def test_a_pickle_without_an_aggregation_sums():
    model, *inputs = problem("random", "cpu")
    for block in model.blocks:
        del block.aggregation
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(*inputs), by_definition(model, *inputs))


def test_second_derivatives_of_the_fused_back_end(device, monkeypatch):
    monkeypatch.setattr(message_passing, "PIECE_VALUES", {device.type: 8 * 32})
    model, nodes, *rest = problem("random", device)
    results = []
    for output in (model(nodes, *rest), by_definition(model, nodes, *rest)):
        (slope,) = torch.autograd.grad(output.square().sum(), nodes, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


def test_aggregation_matches_scipy_sparse(backend, device):
    model, _, _, edge_index = problem("random", device)
    graph = message_passing.GRAPHS[backend](edge_index, 20, 8)
    x, e = rand(20, 8, dtype=torch.float64, device=device), rand(90, 8, dtype=torch.float64, device=device)
    pieces, total = graph.update_edges(model.blocks[0].edge_mlp, x, e.split(graph.piece_size))
    incidence = scipy.sparse.coo_array((np.ones(90), (edge_index[1].cpu(), np.arange(90))), shape=(20, 90))
    check_close(total, incidence @ torch.cat(pieces).numpy(force=True), 1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm, "low_memory": True}])
def test_autocast(backend, device, dtype, options):
    model, *inputs = problem("random", device, torch.float32, backend=backend, **options)
    with torch.autocast(device.type, dtype):
        output = model(*inputs)
    output.sum().backward()
    check_close(output, by_definition(model, *inputs), 0.1)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_graph_is_rebuilt_only_when_it_changes(backend, device):
    model, nodes, edges, edge_index = problem("random", device, backend=backend)
    model(nodes, edges, edge_index)
    graph = model._last_graph
    model(nodes, edges, edge_index.clone())
    assert model._last_graph is graph
    edge_index[0, :40] = 7
    for net in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(net(nodes, edges, edge_index), by_definition(model, nodes, edges, edge_index))


@pytest.mark.parametrize("index", [-1, 20])
def test_an_edge_out_of_range(backend, device, index):
    model, nodes, edges, edge_index = problem("random", device, backend=backend)
    edge_index[1, 5] = index
    with pytest.raises(ValueError, match=rf"from 0 to 19, got \[\d+, {index}\] in column 5"):
        model(nodes, edges, edge_index)
    with pytest.raises(ValueError, match=r"edge_features must have shape \(90, 3\), got \(89, 3\)"):
        model(nodes, edges[1:], edge_index)


def test_the_fused_back_end_compiles_as_one_graph(device):
    model, *inputs = problem("random", device)
    outputs = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), by_definition(model, *inputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), inputs[0]) for output in outputs))


def test_the_fused_back_end_skips_no_hook_and_names_a_wrong_dtype():
    model, nodes, *rest = problem("random", "cpu")
    slope = torch.func.grad(lambda nodes: model(nodes, *rest).sum())(nodes)
    torch.testing.assert_close(slope, torch.autograd.grad(by_definition(model, nodes, *rest).sum(), nodes)[0])
    with pytest.raises(TypeError, match="node_features.*float32"):
        model(nodes.float(), *rest)
    model.blocks[1].edge_mlp[0].register_forward_hook(print)
    with pytest.raises(RuntimeError, match="cannot run its hooks"):
        model(nodes, *rest)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_another_graph(monkeypatch):
    monkeypatch.setattr(message_passing, "PIECE_VALUES", {"cpu": 8 * 32})
    model, *inputs = problem("random", "cpu", aggregation="mean")
    model(*inputs)
    other = rand(30, 4, dtype=torch.float64), rand(200, 3, dtype=torch.float64), (rand(2, 200) * 30).long()
    torch.testing.assert_close(torch.jit.trace(model, inputs)(*other), by_definition(model, *other, "mean"))


@pytest.mark.parametrize("low_memory, pieces", [(False, 1), (True, 2)])
def test_a_gpu_takes_the_edges_in_one_piece_unless_memory_is_short(cuda, low_memory, pieces):
    model, rows = MeshGraphNet(1, 1, 1, layers=1, low_memory=low_memory).to(cuda), []
    model.blocks[0].edge_mlp[2].register_forward_pre_hook(lambda layer, inputs: rows.append(len(inputs[0])))
    with torch.no_grad():
        model(rand(9, 1, device=cuda), rand(140_000, 1, device=cuda), (9 * rand(2, 140_000, device=cuda)).long())
    assert len(rows) == pieces and sum(rows) == 140_000


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_norm_that_mixes_rows_gets_all_the_edges_at_once(device, monkeypatch, low_memory):
    monkeypatch.setattr(message_passing, "PIECE_VALUES", dict.fromkeys(message_passing.PIECE_VALUES, 8 * 16))
    model, *inputs = problem(
        "random", device, norm=partial(nn.BatchNorm1d, track_running_stats=False), low_memory=low_memory
    )
    torch.testing.assert_close(model(*inputs), by_definition(model, *inputs))


def test_running_statistics_that_low_memory_would_spoil_are_refused():
    model, *inputs = problem("random", "cpu", norm=nn.BatchNorm1d, low_memory=True)
    with pytest.raises(RuntimeError, match="running statistics"):
        model(*inputs)
    torch.testing.assert_close(model.eval()(*inputs), by_definition(model, *inputs))


def through_vmap(model, example):
    return lambda nodes, edges, edge_index: torch.vmap(model, (None, None, 0))(nodes, edges, edge_index[None])[0]


UNREAD = {
    "compile": lambda model, example: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, example: torch.export.export(model, example).module(),
    "trace": torch.jit.trace,
    "vmap": through_vmap,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("way", UNREAD)
def test_a_bad_index_is_refused_where_the_edges_cannot_be_read(way):
    model, *features, edge_index = problem("random", "cpu")
    run = UNREAD[way](model, (*features, edge_index))
    torch.testing.assert_close(run(*features, edge_index), by_definition(model, *features, edge_index))
    for row, index in ((0, -1), (1, -1), (0, 20), (0, -(2**63))):
        broken = edge_index.clone()
        broken[row, 7] = index
        with pytest.raises(RuntimeError, match="out of bounds" if way == "trace" else "edge_index holds an index"):
            run(*features, broken)
