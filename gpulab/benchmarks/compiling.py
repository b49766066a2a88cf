"""MeshGraphNet under `torch.compile`, a part at a time. The blocks then share one build, so fifteen compile as
quickly as one. The price is that no kernel spans two parts."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpulab.layers.torch_internals import forget_compiled
from gpulab.models import MeshGraphNet


@functools.cache
def why_not_compiled(device: torch.device) -> str | None:
    """It needs a C++ compiler on a CPU, and Triton and a C compiler on a GPU. A trial finds whatever is missing."""
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.ones(4, device=device))
    except Exception as error:
        return f"torch.compile cannot run here: {str(error).strip().splitlines()[0]}"
    return None


def run_part(forward: Callable[..., object], *inputs: object) -> object:
    return forward(*inputs)


def compile_parts(model: MeshGraphNet, **options: Any) -> None:
    """Each part is compiled at its first call, for exactly that size.

    torch keeps eight builds of a function, and a size takes five for two back ends, so the earlier ones are dropped.
    Past that limit, `fullgraph` makes it raise, where it would otherwise run the part without compiling it.
    """
    forget_compiled(run_part)
    compiled = torch.compile(run_part, fullgraph=True, dynamic=False, **options)
    for part in (model.node_encoder, model.edge_encoder, *model.blocks, model.decoder):
        part.forward = functools.partial(compiled, part.forward)  # type: ignore[method-assign]
