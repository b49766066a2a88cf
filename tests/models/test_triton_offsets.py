"""The kernels past 2^31 values. On a CPU, only a few rows of such a tensor are touched, so it takes no memory."""

import pytest
import torch
from torch.nn.functional import layer_norm, silu

from gpulab.models.triton_blocks.launches import kernels_for
from gpulab.workbook import check_close
from tests.helpers import rand
from tests.models.test_triton_blocks import IS_INTERPRETED, problem

WIDTH, TILE = 32, 16
FAR = 2**31 // WIDTH  # the first row whose offset does not fit in an int32
SETTINGS = {"count": FAR + TILE, "eps": 1e-5, "TILE": TILE, "WIDTH": WIDTH, "SILU": True, "PRECISION": "tf32"}


def ending_in(rows):
    whole = torch.empty(FAR + len(rows), *rows.shape[1:], dtype=rows.dtype)
    whole[FAR:] = rows
    return whole


def values(*shape, seed):
    return (rand(*shape, seed=seed) - 0.5).half()


@pytest.fixture
def kernels(monkeypatch):
    """A launch's only program takes itself for the one whose rows start at FAR."""
    if not IS_INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    monkeypatch.setattr(
        interpreter_builder, "set_grid_idx", lambda *_: setattr(interpreter_builder, "grid_idx", (FAR // TILE, 0, 0))
    )
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)  # which would touch every page
    return kernels_for(torch.device("cpu"))


def test_both_passes_of_the_edges(kernels):
    e, upstream, grad_incoming = (values(TILE, WIDTH, seed=seed) for seed in range(3))
    projected, matrices, vectors = values(2 * TILE, WIDTH, seed=3), values(3, WIDTH, WIDTH, seed=4), rand(5, WIDTH)
    source, destination = torch.arange(TILE).flip(0), torch.arange(TILE) // 3

    e64, (first, second, third), (*biases, weight, bias) = (
        e.double().requires_grad_(),
        matrices.double(),
        vectors.double(),
    )
    z = e64 @ first.T + biases[0] + projected[2 * source] + projected[2 * destination + 1]
    z = silu(silu(z) @ second.T + biases[1]) @ third.T + biases[2]
    expected = e64 + layer_norm(z, [WIDTH], weight, bias)
    expected.backward(upstream.double() + grad_incoming[destination])

    ends = [ending_in(FAR + nodes) for nodes in (source, destination)]
    table = torch.empty(2 * (FAR + TILE), WIDTH, dtype=torch.float16)
    table[2 * FAR :] = projected
    update, result, scratch = (ending_in(e), table, *ends, matrices, vectors), ending_in(0 * e), ending_in(0 * e)
    kernels.update_forward[(1,)](*update, result, **SETTINGS)
    check_close(result[FAR:], expected, 0.01)

    partial_sums = torch.empty(FAR // TILE + 1, 5, WIDTH)
    grads = ending_in(upstream), ending_in(grad_incoming), result, (scratch,) * 2, (scratch,) * 3, partial_sums
    kernels.update_backward[(1,)](*update, matrices.mT.contiguous(), *grads, **SETTINGS)
    check_close(result[FAR:], e64.grad, 0.01)
    check_close(partial_sums[-1, 4], (upstream.double() + grad_incoming[destination]).sum(0), 0.01)


def test_the_sums(kernels):
    rows, totals = values(2 * TILE, WIDTH, seed=0), ending_in(torch.zeros(TILE, WIDTH, dtype=torch.float16))
    starts = ending_in(FAR + 2 * torch.arange(TILE + 1))
    kernels.sum_segments[(1,)](ending_in(rows), None, starts, totals, FAR + TILE, STEP=1, TILE=TILE, WIDTH=WIDTH)
    check_close(totals[FAR:], rows.double().view(TILE, 2, WIDTH).sum(1), 0.002)


def test_a_whole_model_on_a_gpu(real_cuda):
    """The last edges have nodes to themselves, so a small graph must give those nodes the same."""
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    edges, nodes = 2**24 + 64, 2**21 + 8
    destination = torch.arange(edges, device=real_cuda) // 8
    edge_index = torch.stack([destination ^ 1, destination])
    model, x, e, _ = problem(edge_index, real_cuda, torch.float16, nodes, hidden=128, layers=1)
    with torch.no_grad():
        output = model(x, e, edge_index)[-8:]
        model.double().backend = "pyg"
        check_close(output, model(x[-8:].double(), e[-64:].double(), edge_index[:, -64:] - (nodes - 8)), 0.01)
