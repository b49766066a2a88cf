"""SchNet (Schütt et al., 2017): an energy from the distances between neighboring atoms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import gpulab

ELEMENTS = 119


class Interaction(nn.Module):
    """Each atom sums its neighbors' features, weighted by a learned function of their distance."""

    def __init__(self, hidden: int, radial: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(radial, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.project = nn.Linear(hidden, hidden, bias=False)
        self.update = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden))

    def forward(self, x: torch.Tensor, pieces: list[tuple[torch.Tensor, ...]]) -> torch.Tensor:
        projected, total = self.project(x), torch.zeros_like(x)
        for i, j, basis, envelope in pieces:
            total.index_add_(0, i, (projected.index_select(0, j) * self.filter(basis) * envelope).to(x.dtype))
        return x + self.update(total)


class SchNet(nn.Module):
    """Returns one energy per system.

    `neighbors` replaces the search. It is called as `neighbors(positions, cell=cell, batch=batch)`, and
    returns an object with `edge_index` and `distances` of every pair in both directions.
    """

    def __init__(
        self,
        hidden: int = 128,
        layers: int = 6,
        radial: int = 50,
        cutoff: float = 5.0,
        neighbors: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        if hidden < 2 or layers < 1 or radial < 2 or not cutoff > 0:
            raise ValueError(
                f"need hidden >= 2, layers >= 1, radial >= 2, cutoff > 0, got {hidden, layers, radial, cutoff}"
            )
        self.cutoff, self.radial = cutoff, radial
        self.neighbors = gpulab.NeighborList(cutoff) if neighbors is None else neighbors
        self.embedding = nn.Embedding(ELEMENTS, hidden)
        self.interactions = nn.ModuleList(Interaction(hidden, radial) for _ in range(layers))
        self.readout = nn.Sequential(nn.Linear(hidden, hidden // 2), nn.SiLU(), nn.Linear(hidden // 2, 1))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "neighbors":  # torch refuses to put a plain function where a module was
            self._modules.pop(name, None)
        super().__setattr__(name, value)

    def forward(
        self,
        atomic_numbers: torch.Tensor,
        positions: torch.Tensor,
        batch: torch.Tensor | None = None,
        cell: torch.Tensor | None = None,
        *,
        batch_size: int | None = None,
    ) -> torch.Tensor:
        """`batch_size` spares the host from reading the number of systems out of `batch`."""
        if atomic_numbers.is_floating_point() or atomic_numbers.shape != positions.shape[:1]:
            found = f"{atomic_numbers.dtype} {tuple(atomic_numbers.shape)}"
            raise ValueError(f"atomic_numbers must be integers of shape {tuple(positions.shape[:1])}, got {found}")
        if positions.dtype != (dtype := self.embedding.weight.dtype):
            raise TypeError(f"positions must have the model's dtype, {dtype}, got {positions.dtype}")
        if atomic_numbers.is_cpu and not torch.compiler.is_compiling():
            if (unknown := (atomic_numbers < 0) | (atomic_numbers >= ELEMENTS)).any():
                raise ValueError(
                    f"atomic_numbers must be from 0 to {ELEMENTS - 1}, got {int(atomic_numbers[unknown][0])}"
                )
        with torch.profiler.record_function("neighbor search"):
            pairs = self.neighbors(positions, cell=cell, batch=batch)
        distances = pairs.distances.masked_fill(pairs.edge_index[0] < 0, self.cutoff)  # padding has no effect
        edges = [(*pairs.edge_index.clamp(min=0), distances)]
        if positions.is_cpu and not torch.compiler.is_compiling():  # pieces stay in the cache: several times faster
            edges = list(zip(*(values.split(4096) for values in edges[0]), strict=True))
        pieces = [(i, j, *self._expand(distances)) for i, j, distances in edges]
        x = self.embedding(atomic_numbers.long())
        for interaction in self.interactions:
            x = interaction(x, pieces)
        energies = self.readout(x)[:, 0].to(positions.dtype) + 0 * pairs.distances[:1].sum()  # NaN if a list overflowed
        if batch is None:
            return energies.sum(0, keepdim=True)
        if batch_size is None:
            batch_size = len(cell) if cell is not None and cell.ndim == 3 else int(batch.max()) + 1 if len(batch) else 0
        return energies.new_zeros(batch_size).index_add(0, batch.long(), energies)

    def _expand(self, distances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fraction = distances[:, None] / self.cutoff
        centers = torch.arange(self.radial, dtype=fraction.dtype, device=fraction.device)
        # The floor keeps the Gaussians' tails out of the subnormal range, where a CPU crawls.
        basis = (-0.5 * (fraction * (self.radial - 1) - centers).square()).clamp(min=-30).exp()
        # Zero, with zero slope, at the cutoff.
        envelope = 0.5 * (torch.cos(math.pi * fraction.clamp(max=1)) + 1)
        return basis, envelope
