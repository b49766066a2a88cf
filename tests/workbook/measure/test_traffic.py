"""Each expected count is worked out from the shapes."""

import pytest
import torch
from torch.nn import functional

from gpulab.workbook.measure.traffic import bytes_by_op, bytes_moved

ROW = 8 * 4  # x is 100 rows of 8 float32 values
X = 100 * ROW
INDEX = 6 * 8  # index is 6 int64 values

CASES = {
    "two operands": (lambda x, index: x + x.flip(0), 2 * X + 3 * X),
    "one operand twice": (lambda x, index: x * x, 2 * X),
    "in place": (lambda x, index: x.relu_(), 2 * X),
    "out": (lambda x, index: torch.neg(x[:50], out=x[50:]), X),
    "views": (lambda x, index: x.T[2:].unsqueeze(0).detach().split(2, 1)[0].squeeze_(0), 0),
    "a reshape that is a view": (lambda x, index: x.reshape(-1).to(torch.float32).contiguous(), 0),
    "a reshape that copies": (lambda x, index: x.T.reshape(-1), 2 * X),
    "empty": (lambda x, index: torch.empty_like(x), 0),
    "zeros": (lambda x, index: (torch.zeros_like(x), x.new_zeros(8), x.zero_()), 2 * X + ROW),
    "copy": (lambda x, index: x[:50].copy_(x[50:]), X),
    "cast": (lambda x, index: x.half(), X + X // 2),
    "broadcast": (lambda x, index: x + x[0], 2 * X + ROW),
    "expanded": (lambda x, index: x + x[0].expand(100, 8), 2 * X + ROW),
    "no rows": (lambda x, index: x[0].expand(0, 8).neg(), 0),
    "reduction": (lambda x, index: x.sum(0), X + ROW),
    "product": (lambda x, index: functional.linear(x, x[:3]), X + 3 * ROW + 100 * 3 * 4),
    "concatenation": (lambda x, index: torch.cat([x, x[:3]]), 2 * 103 * ROW),
    "indexing": (lambda x, index: x[index], INDEX + 2 * 6 * ROW),
    "index_select": (lambda x, index: x.index_select(0, index), INDEX + 2 * 6 * ROW),
    "gather": (lambda x, index: x.gather(0, index[:, None].expand(6, 8)), INDEX + 2 * 6 * ROW),
    "assignment": (lambda x, index: x.index_put_([index], x[0].neg()), 2 * ROW + INDEX + ROW + 6 * ROW),
    "index_add_": (lambda x, index: x[:50].index_add_(0, index, x[50:56]), INDEX + 3 * 6 * ROW),
    "index_add": (lambda x, index: x.index_add(0, index, x[:6]), 2 * X + INDEX + 3 * 6 * ROW),
    "scatter_add_": (lambda x, index: x[:50].scatter_add_(0, index[:, None].expand(6, 8), x[94:]), INDEX + 18 * ROW),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("case", CASES)
def test_counts(case, where, mode):
    function, expected = CASES[case]
    with mode():
        x, index = torch.ones(100, 8, device=where), torch.tensor([3, 3, 0, 7, 9, 3], device=where)
        assert bytes_moved(lambda: function(x, index)) == expected


def test_a_bag_reads_every_row_and_writes_their_sums():
    x, index = torch.ones(100, 8), torch.tensor([[3, 3], [0, 7], [9, 3]])
    counts = bytes_by_op(lambda: functional.embedding_bag(index, x, mode="sum"))
    assert next(iter(counts.values())) == 6 * ROW + INDEX + 3 * 8 + 3 * ROW  # an offset for each bag


@pytest.mark.parametrize("gather", [lambda x, index: x[index], lambda x, index: x.index_select(0, index)])
def test_the_backward_pass_is_counted(gather):
    x, index, dy = torch.ones(100, 8, requires_grad=True), torch.tensor([3, 3, 0, 7, 9, 3]), torch.ones(6, 8)
    forward, zeros, scatter = INDEX + 2 * 6 * ROW, X, INDEX + 3 * 6 * ROW
    assert bytes_moved(lambda: torch.autograd.grad(gather(x, index), x, dy)) == forward + zeros + scatter


def test_layer_norm_is_one_op_in_each_pass():
    x, weight = torch.randn(100, 8, requires_grad=True), torch.ones(8, requires_grad=True)
    dy, statistics = torch.ones(100, 8), 2 * 100 * 4
    counts = bytes_by_op(lambda: torch.autograd.grad(functional.layer_norm(x, [8], weight), [x, weight], dy))
    assert counts == {
        "aten::native_layer_norm_backward": 3 * X + 2 * ROW + statistics,
        "aten::native_layer_norm": 2 * X + ROW + statistics,
    }


def test_the_function_runs_once_and_keeps_its_effects():
    x = torch.zeros(3)
    bytes_moved(lambda: x.add_(1))
    assert x.tolist() == [1, 1, 1]


def test_a_sparse_tensor_is_refused():
    sparse = torch.eye(3).to_sparse()
    with pytest.raises(TypeError, match="dense tensors only"):
        bytes_moved(lambda: sparse.neg())
