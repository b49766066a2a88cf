"""Gather from a table and add into one, a piece of edges at a time, at a cost that is linear in every derivative.

The gradient of a plain gather is a zero-filled copy of the table. One for each piece makes the backward pass
quadratic. So each function here hands the table on to the next piece: one gradient then comes back through all
the pieces, and each adds its rows to it.
"""

from typing import Any

import torch

from gpulab.models.tracing import is_traced


class GatherRows(torch.autograd.Function):
    """`table[index]`, and `table` again. An index with two axes gives `table[index].sum(1)`, in one pass."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        ctx.set_materialize_grads(False)
        if index.ndim == 2:
            return torch.nn.functional.embedding_bag(index, table.detach(), mode="sum"), table.detach()
        return table.index_select(0, index), table.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        (index,), (rows_grad, table_grad) = ctx.saved_tensors, grads
        if rows_grad is None:
            return table_grad, None
        table_grad = rows_grad.new_zeros(ctx.shape) if table_grad is None else table_grad
        for column in index.unbind(1) if index.ndim == 2 else [index]:
            table_grad.index_add_(0, column, rows_grad)
        return table_grad, None


class AddRows(torch.autograd.Function):
    """`table.index_add_(0, index, rows)`. Its backward pass is a gather, which training on forces differentiates."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(index)
        ctx.mark_dirty(table)
        return table.index_add_(0, index, rows)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        (index,), (table_grad,) = ctx.saved_tensors, grads
        if is_traced() or not (torch.is_grad_enabled() and table_grad.requires_grad):
            return table_grad, None, table_grad.index_select(0, index)
        rows_grad, table_grad = GatherRows.apply(table_grad, index)
        return table_grad, None, rows_grad
