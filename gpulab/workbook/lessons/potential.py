"""The solution of lesson 9's first step in either precision, so that the lesson can rank it before it is solved."""

from typing import Any

import torch
import warp as wp

from gpulab.lockstep import run_kernel


def kernel_for(real: Any, point: Any) -> wp.Kernel:
    @wp.kernel
    def sum_over_atoms(
        probes: wp.array[point], atoms: wp.array[point], charges: wp.array[real], softening: real, out: wp.array[real]
    ) -> None:
        p = wp.tid()
        probe = probes[p]
        total = real(0.0)
        for a in range(atoms.shape[0]):
            total += charges[a] / wp.sqrt(wp.length_sq(probe - atoms[a]) + softening * softening)
        out[p] = total

    return sum_over_atoms


KERNELS = {torch.float32: kernel_for(wp.float32, wp.vec3), torch.float64: kernel_for(wp.float64, wp.vec3d)}


def potential_by_kernel(
    probes: torch.Tensor, atoms: torch.Tensor, charges: torch.Tensor, softening: float
) -> torch.Tensor:
    """It computes in the precision of its tensors."""
    result = probes.new_empty(len(probes))
    run_kernel(KERNELS[probes.dtype], len(probes), probes, atoms, charges, softening, result)
    return result
