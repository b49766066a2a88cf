"""SchNet's backward pass at two sizes, ten times apart: its time should grow as the atoms do.

The work does. But glibc may keep the pages that a pass has freed, or give them back, and then the next pass pays for
fresh ones. To time the work alone, set MALLOC_TRIM_THRESHOLD_=1099511627776 and MALLOC_MMAP_THRESHOLD_=33554432.
"""

from collections.abc import Iterator
from functools import partial

import torch

from gpulab.benchmarks.clouds import random_points
from gpulab.benchmarks.runner import Workload
from gpulab.models import SchNet
from gpulab.workbook.measure.timing import Contenders

DENSITY = 0.03  # atoms in a cubic Angstrom, which gives each 16 neighbors


def backward_pass(atoms: int, on_forces: bool, device: torch.device) -> Contenders:
    model, side = SchNet(layers=1).to(device), (atoms / DENSITY) ** (1 / 3)
    positions = (side * random_points(atoms)).to(device).requires_grad_()
    numbers = torch.ones(atoms, dtype=torch.int64, device=device)
    loss = model(numbers, positions, cell=side * torch.eye(3, device=device)).sum()
    if on_forces:
        loss = torch.autograd.grad(loss, positions, create_graph=True)[0].square().sum()
    return {"SchNet": partial(loss.backward, retain_graph=True)}


def backward_workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    for target in ("energy", "forces") if full else ("energy",):  # the forces' graph takes about 10 GB
        for atoms in (4_000, 40_000):
            name = f"SchNet's backward pass from the {target}, {atoms:,} atoms"
            yield Workload(name, atoms, partial(backward_pass, atoms, target == "forces", device), 3)
