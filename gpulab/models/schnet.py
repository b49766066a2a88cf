"""SchNet (Schütt et al., 2017): an energy from the distances between neighboring atoms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import gpulab
from gpulab.layers.search.devices import is_capturing
from gpulab.models.pair_checks import (
    Pairs,
    Pbc,
    check_pairs,
    check_result,
    check_settings,
    is_neighbor_list,
    settings_of,
)
from gpulab.models.piecewise import AddRows, GatherRows
from gpulab.models.precision import HALVES, in_float32, product_dtype, safe_piece_size, widened
from gpulab.models.settings import RecordsSettings
from gpulab.models.tracing import as_in_the_forward_pass, is_traced, within_range

ELEMENTS = 119
PIECE_PAIRS = 4096  # on a CPU, pieces of this size stay in the cache: several times faster


class Interaction(nn.Module):
    """Each atom sums its neighbors' features, weighted by a learned function of their distance."""

    def __init__(self, hidden: int, radial: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(radial, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.project = nn.Linear(hidden, hidden, bias=False)
        self.update = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden))

    def forward(self, x: torch.Tensor, pieces: list[tuple[torch.Tensor, ...]]) -> torch.Tensor:
        projected = widened(self.project(x))  # its gradient is a sum over neighbors too
        total = torch.zeros_like(projected)
        for i, j, basis, envelope in pieces:
            if len(pieces) == 1:
                total = total.index_add(0, i, projected.index_select(0, j) * self.filter(basis) * envelope)
            else:
                features, projected = GatherRows.apply(projected, j)
                total = AddRows.apply(total, i, features * self.filter(basis) * envelope)
        return x + self.update(total.to(x.dtype))


def unused_slots(pairs: Pairs, atoms: int) -> torch.Tensor:
    i, j = pairs.edge_index
    beyond = i >= atoms
    if (used := getattr(pairs, "num_pairs", None)) is not None:  # `pad_index` may name a real atom
        beyond = beyond | (torch.arange(i.shape[0], device=i.device) >= used)
    return (i < 0) | ((i == j) & beyond)


def count_systems(batch: torch.Tensor, cell: torch.Tensor | None, pbc: Pbc) -> Any:  # an int, or a tensor in a trace
    if cell is not None and cell.ndim == 3:
        return cell.shape[0]
    if cell is not None and pbc is not None and (flags := torch.as_tensor(pbc)).ndim == 2:
        return flags.shape[0]
    systems = nn.functional.pad(batch.long() + 1, (0, 1)).max()
    return systems if torch.jit.is_tracing() else int(systems)  # a trace would keep a number for good


class SchNet(RecordsSettings):
    """Returns one energy per system.

    `neighbors` replaces the search. It is called as `neighbors(positions, cell=cell, batch=batch)`, with `pbc` too
    if that is given, and returns an object with `edge_index` and `distances` of every pair in both directions.
    A search other than ours is checked against brute force at each call, on a sample of a large system's atoms, and to
    within 1% of the cutoff. Under `vmap`, the list needs `max_pairs`.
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
        check_settings(self.neighbors, cutoff)
        self.embedding = nn.Embedding(ELEMENTS, hidden)
        self.interactions = nn.ModuleList(Interaction(hidden, radial) for _ in range(layers))
        self.readout = nn.Sequential(nn.Linear(hidden, hidden // 2), nn.SiLU(), nn.Linear(hidden // 2, 1))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "neighbors" and hasattr(self, name):
            delattr(self, name)  # torch refuses to put a plain function where a module was
        super().__setattr__(name, value)

    def _settings(self) -> dict[str, object]:
        return {"cutoff": float(self.cutoff)}

    def forward(
        self,
        atomic_numbers: torch.Tensor,
        positions: torch.Tensor,
        batch: torch.Tensor | None = None,
        cell: torch.Tensor | None = None,
        pbc: Pbc = None,
        *,
        batch_size: int | None = None,
    ) -> torch.Tensor:
        """`cell` and `pbc` are those of `neighbor_list`. The energies have the dtype of `positions`, which may be
        float32 for a half-precision model. `batch_size` spares the host from reading the number of systems."""
        self._check_atoms(atomic_numbers, positions)
        if batch is None and batch_size not in (None, 1):
            raise ValueError(f"batch_size={batch_size} needs batch, which says what system each atom is in")
        with as_in_the_forward_pass(self, atomic_numbers, positions, batch, cell, pbc):
            pairs = self._search(positions, batch, cell, pbc)
            x = self._embed(atomic_numbers.long())
            columns = self._columns(pairs, x.shape[0])
            if not settings_of(self.neighbors) and x.shape[0] and not is_capturing(x.device):
                overflowed = pairs.distances[:1].isnan().any()
                check_pairs(columns, overflowed, self.cutoff, widened(positions.detach()), batch, cell, pbc)
            pieces = [(i, j, *self._expand(distances)) for i, j, distances in self._split(columns)]
            for interaction in self.interactions:
                x = interaction(x, pieces)
        # Added one by one, the energies of half a million atoms can be 0.1% off even in float32.
        energies = self.readout(x)[:, 0].to(torch.float32 if x.is_mps else torch.float64)
        energies = energies + 0 * pairs.distances[:1].sum()  # NaN if a list overflowed
        if batch is None:
            return energies.sum(0, keepdim=True).to(positions.dtype)
        systems = count_systems(batch, cell, pbc) if batch_size is None else batch_size
        if batch.is_cpu and not is_traced() and (batch >= systems).any():
            raise ValueError(f"batch names system {int(batch.max())}, but batch_size is {systems}")
        batch = within_range("batch", batch.long(), systems)
        return energies.new_zeros(systems).index_add(0, batch, energies).to(positions.dtype)

    def _search(
        self, positions: torch.Tensor, batch: torch.Tensor | None, cell: torch.Tensor | None, pbc: Pbc
    ) -> Pairs:
        check_settings(self.neighbors, self.cutoff)  # either may have been changed
        if is_neighbor_list(self.neighbors):  # a distance in bfloat16 is off by up to a sixth of a Gaussian's width
            positions = widened(positions)
        options = {} if pbc is None else {"pbc": pbc}
        with torch.profiler.record_function("neighbor search"):
            pairs = self.neighbors(positions, cell=cell, batch=batch, **options)
        check_result(pairs, positions)
        return pairs

    def _check_atoms(self, atomic_numbers: torch.Tensor, positions: torch.Tensor) -> None:
        for name, value in (("atomic_numbers", atomic_numbers), ("positions", positions)):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
        if atomic_numbers.is_floating_point() or atomic_numbers.shape != positions.shape[:1]:
            found = f"{atomic_numbers.dtype} {tuple(atomic_numbers.shape)}"
            raise ValueError(f"atomic_numbers must be integers of shape {tuple(positions.shape[:1])}, got {found}")
        dtype = self.embedding.weight.dtype
        if positions.dtype != dtype and not (dtype in HALVES and positions.dtype == torch.float32):
            raise TypeError(f"positions must have the model's dtype, {dtype}, got {positions.dtype}")
        if atomic_numbers.is_cpu and not is_traced():
            if (unknown := (atomic_numbers < 0) | (atomic_numbers >= ELEMENTS)).any():
                raise ValueError(
                    f"atomic_numbers must be from 0 to {ELEMENTS - 1}, got {int(atomic_numbers[unknown][0])}"
                )

    def _embed(self, numbers: torch.Tensor) -> torch.Tensor:
        dtype = self.embedding.weight.dtype
        if dtype in HALVES and not self.embedding.sparse:  # an element's gradient is a sum over all its atoms
            return in_float32(self.embedding, numbers).to(dtype)
        return self.embedding(numbers)

    def _columns(self, pairs: Pairs, atoms: int) -> tuple[torch.Tensor, ...]:
        """`(i, j, distances)`. Unused slots name a real atom at the cutoff, where they have no effect."""
        unused = unused_slots(pairs, atoms)
        columns = *pairs.edge_index.masked_fill(unused, 0), widened(pairs.distances).masked_fill(unused, self.cutoff)
        if not torch.jit.is_tracing() and atoms == 0:  # a trace would drop the pairs of every later input
            return tuple(column[:0] for column in columns)
        return columns

    def _split(self, columns: tuple[torch.Tensor, ...]) -> list[tuple[torch.Tensor, ...]]:
        distances = columns[2]
        if not distances.is_cpu or is_traced():
            return [columns]
        size = PIECE_PAIRS
        if torch.is_grad_enabled():
            size = safe_piece_size(size, len(distances), product_dtype(self.embedding.weight))
        return list(zip(*(column.split(size) for column in columns), strict=True))

    def _expand(self, distances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fraction = distances[:, None] / self.cutoff
        centers = torch.arange(self.radial, dtype=fraction.dtype, device=fraction.device)
        # The floor keeps the Gaussians' tails out of the subnormal range, where a CPU crawls.
        basis = (-0.5 * (fraction * (self.radial - 1) - centers).square()).clamp(min=-30).exp()
        # Zero, with zero slope, at the cutoff.
        envelope = 0.5 * (torch.cos(math.pi * fraction.clamp(max=1)) + 1)
        return basis.to(self.embedding.weight.dtype), envelope
