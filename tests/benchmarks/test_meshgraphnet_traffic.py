"""The count on fake tensors agrees with sums worked out from the shapes, and with the real libraries on real ones."""

import functools
from collections import Counter

import pytest
import torch

from gpulab.benchmarks.meshgraphnet_traffic import DglInTorch, both_passes, by_kind, step_bytes
from gpulab.models import message_passing
from gpulab.models.meshgraphnet import make_mlp
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.measure.traffic import Traffic, bytes_by_op

NODES, EDGES = 200_000, 1_200_000
counted = functools.cache(functools.partial(step_bytes, layers=1))


@pytest.mark.parametrize("backend", ["dgl", "pyg", "fused"])
@pytest.mark.parametrize("half_norm, itemsize", [(False, 4), (True, 2)])
def test_the_norms_dtype_sets_the_bytes_of_what_follows(backend, half_norm, itemsize):
    kinds, row = counted(backend, half_norm), 128 * itemsize
    joined = 2 * NODES + (0 if backend == "fused" else 3 * EDGES)
    assert kinds["concatenation"] == pytest.approx(2 * joined * row, rel=0.01)
    normalized = 2 * (NODES + EDGES)  # by the encoders and by the block
    assert kinds["LayerNorm"] == pytest.approx((2 + 3) * normalized * row, rel=0.02)
    assert (kinds["casts"] < EDGES * row) is half_norm


@pytest.mark.parametrize("backend", ["pyg", "fused"])
def test_fake_tensors_count_as_real_ones_do(backend):
    real = by_kind(bytes_by_op(both_passes(backend, False, nodes=10, layers=1)))
    assert step_bytes(backend, False, nodes=10, layers=1) == real


def test_the_copy_of_dgls_block_has_its_values_and_moves_its_bytes():
    try:
        message_passing.import_dgl()
    except RuntimeError as error:
        pytest.skip(str(error))
    mesh, mlp = cylinder_mesh(200), make_mlp(384, 128, 128, torch.nn.LayerNorm)
    nodes, edges = len(mesh.points), mesh.edge_index.shape[1]
    x, e = torch.randn(nodes, 128, requires_grad=True), torch.randn(edges, 128, requires_grad=True)
    results, moved = [], []

    def run(graph):
        _, total = graph.update_edges(mlp, x, [e])
        results.append([total, *torch.autograd.grad(total.square().sum(), [x, e])])

    for kind in (message_passing.DglGraph, DglInTorch):
        graph = kind(mesh.edge_index, nodes, 1)
        with Traffic(Counter()) as traffic:  # torch's ops alone, since `bytes_moved` refuses DGL's kernels
            run(graph)
        moved.append(traffic.by_op.total())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    unseen = (edges + nodes + 2 * edges) * 128 * 4  # DGL's sum, and the gather that is its gradient
    assert moved[1] - moved[0] == pytest.approx(unseen, rel=0.05)
