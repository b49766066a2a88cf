"""The bytes that one of torch's ops must touch if it makes one pass over its tensors.

An op that is not named below is charged for its whole tensors, even if it changes only a part.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from gpulab.layers.torch_internals import in_backward_pass, schema_of, tree_leaves

# Ops by name, without the underscore that marks the in-place form.
FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FILLS = {"copy", "fill", "zero", "normal", "uniform", "random", "new_zeros", "new_ones", "new_full"}
GATHERS = {"index", "index_select", "gather", "take", "embedding"}
BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
ADDING_SCATTERS = {"index_add", "index_reduce", "scatter_add", "scatter_reduce"}
SCATTERS = ADDING_SCATTERS | {"index_copy", "index_put", "_index_put_impl", "scatter"}


def stored_bytes(tensor: torch.Tensor) -> int:
    """A dimension that is broadcast has a stride of 0, and takes no memory."""
    if tensor.layout != torch.strided:
        raise TypeError(f"bytes are counted for dense tensors only, got {tensor.layout}")
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return math.prod(sizes) * tensor.element_size()


def bytes_in(values: Iterable[Any]) -> int:
    """The size of all tensors among `values`. One that appears twice, as in `x * x`, counts once."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, torch.Tensor)}
    return sum(stored_bytes(tensor) for tensor in tensors.values())


def scattered_values(name: str, arguments: dict[str, Any]) -> int:
    """How many values a scatter sends to its target."""
    if "source" in arguments:
        return arguments["source"].numel()
    if name.startswith("scatter"):
        return arguments["index"].numel()
    index = tuple(slice(None) if part is None else part for part in arguments["indices"])
    return arguments["self"][index].numel()


def scatter_bytes(name: str, in_place: bool, arguments: dict[str, Any]) -> int:
    target, *others = arguments.values()
    sent = scattered_values(name, arguments) * target.element_size()
    adds = name in ADDING_SCATTERS or arguments.get("accumulate")
    # Autograd's formulas scatter in place, and switch to the copying form only because we are watching.
    copies = not in_place and not in_backward_pass()
    return bytes_in(others) + (2 * sent if adds else sent) + (2 * target.nbytes if copies else 0)


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in zip(schema_of(op).arguments, args, strict=False)} | kwargs


def written_bytes(op: Any, arguments: dict[str, Any], result: Any) -> int:
    """The size of its results, and of the arguments that it changes."""
    changed = [arguments.get(p.name) for p in schema_of(op).arguments if p.alias_info and p.alias_info.is_write]
    return bytes_in([result, changed])


def op_bytes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.is_view or torch.Tag.inplace_view in op.tags or name in FREE:
        return 0
    arguments = by_name(op, args, kwargs)
    outputs = {parameter.name for parameter in schema_of(op).arguments if parameter.is_out}
    inputs = {key: value for key, value in arguments.items() if key not in outputs}
    if name in SCATTERS:
        return scatter_bytes(name, schema_of(op).is_mutable and not outputs, inputs)

    written = written_bytes(op, arguments, result)
    others = list(inputs.values())[1:]
    if name in GATHERS:
        return written + bytes_in(others) + written
    if name in BAGS:  # its other results are bookkeeping, which differs from device to device
        table = inputs["weight"]
        rows = inputs["indices"].numel() * table.shape[1] * table.element_size()
        return rows + bytes_in(others) + result[0].nbytes
    if name in FILLS or name.endswith("_like"):  # the first argument is not read
        return bytes_in(others) + written
    return bytes_in(inputs.values()) + written
