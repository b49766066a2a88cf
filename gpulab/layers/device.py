"""The one place where a search chooses between its CUDA path and its CPU path."""

import torch
import warp as wp

# `lockstep` sets this name on Warp while it runs CUDA builds on CPU tensors. There, a pasted layer sees it too.
LOCKSTEP_MARK = "cuda_builds_run_on_the_cpu"


def in_lockstep() -> bool:
    return LOCKSTEP_MARK in vars(wp)


def on_cuda_path(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or in_lockstep()
