"""The neighbor list beside vesin, torchmd-net and nvalchemi-toolkit-ops: float32, every output, 5 A."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import ase.build
import numpy as np
import torch

from gpulab import NeighborList, neighbor_list
from gpulab.benchmarks.argon import argon_at_constant_pressure
from gpulab.benchmarks.clouds import AWKWARD, awkward_cloud, random_points
from gpulab.benchmarks.peers import if_available
from gpulab.benchmarks.runner import Workload
from gpulab.benchmarks.schnet import backward_workloads
from gpulab.models import SchNet
from gpulab.short import neighbor_list as short
from gpulab.workbook.data.files import data_folder
from gpulab.workbook.data.structures import Structure, benchmark_molecules, bundled_structure, read_structure
from gpulab.workbook.measure.timing import Contenders

CUTOFF, SKIN = 5.0, 1.0
SILICON = "silicon, 64 atoms"
GAS = "a sparse gas"
SOLVATED = "periodic/5dfr_solv-cube_equil.pdb"


@if_available
def with_vesin(
    frames: list[torch.Tensor], cell: torch.Tensor | None, copy: bool = True, skin: float = 0.0
) -> Callable[[], object]:
    """vesin has no batches, so it takes the systems in a loop. Without `copy`, its results last until its next call."""
    search = importlib.import_module("vesin").NeighborList(cutoff=CUTOFF, full_list=True, skin=skin)
    box = np.zeros((3, 3)) if cell is None else cell.double().numpy()
    arrays = [frame.double().numpy() for frame in frames]

    def run() -> None:
        for points in arrays:
            search.compute(points, box, cell is not None, "ijSdD", copy=copy)

    return run


@if_available
def with_torchmd(
    positions: torch.Tensor, cell: torch.Tensor | None, batch: torch.Tensor | None, pairs: int
) -> Callable[[], object] | str:
    layer = importlib.import_module("torchmdnet.models.utils").OptimizedDistance
    if len(positions) > 12_000 and not positions.is_cuda:
        return "its CPU search is quadratic in the whole batch"
    strategy = "cell" if positions.is_cuda and len(positions) > 12_000 else "brute"
    search = layer(cutoff_upper=CUTOFF, max_num_pairs=pairs + 64, return_vecs=True, box=cell, strategy=strategy)
    return partial(search.to(positions.device), positions, batch)


@if_available
def with_nvalchemi(
    positions: torch.Tensor, cell: torch.Tensor | None, batch: torch.Tensor | None, **options: object
) -> Callable[[], object]:
    search = importlib.import_module("nvalchemiops.torch.neighbors").neighbor_list
    periodic = (
        {} if cell is None else {"cell": cell[None], "pbc": torch.ones(1, 3, dtype=torch.bool, device=cell.device)}
    )
    systems = None if batch is None else batch.int()
    options |= {"batch_idx": systems, "return_neighbor_list": True, "max_neighbors": 128}
    return partial(search, positions, CUTOFF, **periodic, **options)


def tiled(structure: Structure, times: tuple[int, int, int]) -> Structure:
    assert structure.cell is not None
    offsets = torch.tensor(list(itertools.product(*map(range, times)))).float() @ structure.cell
    positions = (offsets[:, None] + structure.positions).flatten(0, 1)
    return Structure(structure.numbers.repeat(len(offsets)), positions, structure.cell * torch.tensor(times)[:, None])


def protein_in_water() -> tuple[str, Structure]:
    if (data_folder() / SOLVATED).exists():
        return "solvated DHFR", read_structure(data_folder() / SOLVATED)
    return "solvated villin", bundled_structure("test")


def silicon() -> Structure:
    """A small crystal, in which most pairs cross a face."""
    atoms = ase.build.bulk("Si", cubic=True).repeat(2)
    positions, cell = torch.tensor(atoms.positions).float(), torch.tensor(atoms.cell.array).float()
    return Structure(torch.tensor(atoms.numbers), positions, cell)


def small_systems() -> dict[str, Structure]:
    name, molecule = next(iter(benchmark_molecules().items()))
    return {name: molecule, f"{name}, periodic": molecule._replace(cell=12 * torch.eye(3)), SILICON: silicon()}


def workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    def searches(structure: Structure, copies: int) -> Contenders:
        _, positions, systems = structure.to(device).repeat(copies)
        cell, batch = structure.to(device).cell, systems if copies > 1 else None
        ours = partial(neighbor_list, positions, CUTOFF, cell=cell, batch=batch)
        plain = partial(short.neighbor_list, positions, CUTOFF, cell=cell, batch=batch)
        pairs = int(ours().num_pairs)
        return {
            "vesin": with_vesin([structure.positions] * copies, structure.cell),
            "vesin, no copy": with_vesin([structure.positions] * copies, structure.cell, copy=False),
            "gpulab": ours,
            "gpulab, short": plain if pairs <= short.MAX_PAIRS else f"over its limit of {short.MAX_PAIRS:,} pairs",
            "torchmd-net": with_torchmd(positions, cell, batch, pairs),
            "nvalchemi (indices only)": with_nvalchemi(positions, cell, batch),
        }

    def small_steps(structure: Structure) -> Contenders:
        """One call after another, as in a simulation. The atoms jitter, so the number of pairs changes."""
        noise = torch.randn(100, *structure.positions.shape, generator=torch.Generator().manual_seed(0))
        frames, cell = list(structure.positions + 0.05 * noise), structure.to(device).cell

        def run(search: Callable[..., object], moved: list[torch.Tensor]) -> None:
            for frame in moved:
                search(frame, CUTOFF, cell=cell)

        moved = [frame.to(device) for frame in frames]
        return {
            "vesin": with_vesin(frames, structure.cell),
            "vesin, no copy": with_vesin(frames, structure.cell, copy=False),
            "gpulab": partial(run, neighbor_list, moved),
            "gpulab, for gradients": partial(run, neighbor_list, [frame.clone().requires_grad_() for frame in moved]),
            "gpulab, short": partial(run, short.neighbor_list, moved),
        }

    def trajectory(structure: Structure) -> Contenders:
        """Atoms drift for 20 steps and come back, far enough to outrun the skin twice."""
        velocity = torch.nn.functional.normalize(
            torch.randn(structure.positions.shape, generator=torch.Generator().manual_seed(0))
        )
        frames = [structure.positions + 0.03 * min(step, 40 - step) * velocity for step in range(40)]
        moved, cell = [frame.to(device) for frame in frames], structure.to(device).cell

        def run(layer: NeighborList) -> None:
            for frame in moved:
                layer(frame, cell)

        return {
            "vesin": with_vesin(frames, structure.cell, skin=SKIN),
            "vesin, no copy": with_vesin(frames, structure.cell, copy=False, skin=SKIN),
            "gpulab": partial(run, NeighborList(CUTOFF, skin=SKIN)),
            "gpulab, no skin": partial(run, NeighborList(CUTOFF)),
        }

    def constant_pressure() -> Contenders:
        frames = [(positions.to(device), cell.to(device)) for positions, cell in argon_at_constant_pressure(200)]

        def run(skin: float) -> None:
            layer = NeighborList(8.0, skin=skin)
            for frame in frames:
                layer(*frame)

        return {"gpulab, no skin": partial(run, 0.0), "gpulab": partial(run, SKIN)}

    def awkward(kind: str, size: int) -> Contenders:
        """The gas has hardly a pair, so its peak memory is all scratch."""
        positions = 1000 * CUTOFF * random_points(size) if kind == GAS else CUTOFF * awkward_cloud(kind, size)
        return {"vesin": with_vesin([positions], None), "gpulab": partial(neighbor_list, positions.to(device), CUTOFF)}

    def backward(structure: Structure) -> Contenders:
        """Forces and the cell's gradient, beside autograd through the same formula on the same pairs."""
        assert structure.cell is not None
        positions, cell = (given.to(device).clone().requires_grad_() for given in (structure.positions, structure.cell))
        pairs = neighbor_list(positions, CUTOFF, cell=cell)
        i, j = pairs.edge_index
        vectors = positions.index_select(0, j) - positions.index_select(0, i) + pairs.shifts.float() @ cell
        return {
            name: partial(torch.autograd.grad, distances.square().sum(), (positions, cell), retain_graph=True)
            for name, distances in (("plain torch", vectors.norm(dim=1)), ("gpulab", pairs.distances))
        }

    def inference(structure: Structure) -> Contenders:
        model, (numbers, positions, *_) = SchNet().to(device).requires_grad_(False), structure.to(device)
        return {"SchNet": partial(model, numbers, positions), "its search": partial(model.neighbors, positions)}

    (small, ala2), (peptide, cln), (protein, dhfr), (large, fc9) = benchmark_molecules().items()
    water, solvated = protein_in_water()
    cases = [
        (small, ala2, 1),
        (small, ala2, 1024),
        (peptide, cln, 64),
        (protein, dhfr, 1),
        (large, fc9, 1),
        (water, solvated, 1),
        (SILICON, silicon(), 64),
    ]
    if full:
        cases += [(small, ala2, 10240)] + [(f"{water}, tiled {n}x2x1", tiled(solvated, (n, 2, 1)), 1) for n in (2, 20)]
    for name, structure, copies in cases:
        size = copies * len(structure.numbers)
        yield Workload(
            f"{name} x {copies}" if copies > 1 else name,
            size,
            partial(searches, structure, copies),
            21 if size < 50_000 else 7 if size < 500_000 else 3,
        )
    for name, structure in small_systems().items():
        yield Workload(f"100 calls, {name}", len(structure.numbers), partial(small_steps, structure), 21)
    for name, structure in ((protein, dhfr), (water, solvated)):
        yield Workload(f"40 steps with a skin, {name}", len(structure.numbers), partial(trajectory, structure), 5)
    yield Workload("200 steps at constant pressure, argon at 8 A", 256, constant_pressure, 7)
    yield Workload(f"backward, {water}", len(solvated.numbers), partial(backward, solvated))
    for kind in AWKWARD:
        yield Workload(f"awkward, {kind}", 20_000, partial(awkward, kind, 20_000), 5)
    if full:
        yield Workload(f"awkward, {GAS}", 2_000_000, partial(awkward, GAS, 2_000_000), 3)
    yield Workload(f"inference, {protein}", len(dhfr.numbers), partial(inference, dhfr), 5)
    yield from backward_workloads(device, full)


def counted_systems() -> dict[str, tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]]:
    """The positions, cell and batch of each. In the lone protein's box, no pair crosses a face."""
    name, protein = list(benchmark_molecules().items())[2]
    water, solvated = protein_in_water()
    _, crystals, batch = silicon().repeat(64)
    return {
        **{name: (structure.positions, structure.cell, None) for name, structure in small_systems().items()},
        f"{SILICON} x 64": (crystals, silicon().cell, batch),
        f"{name}, periodic": (protein.positions, 62.23 * torch.eye(3), None),  # the cube in which DHFR is solvated
        water: (solvated.positions, solvated.cell, None),
    }


def counted_workloads() -> Iterator[Workload]:
    def contenders(positions: torch.Tensor, cell: torch.Tensor | None, batch: torch.Tensor | None) -> Contenders:
        ours: Contenders = {
            "gpulab": partial(neighbor_list, positions, CUTOFF, cell=cell, batch=batch),
            "gpulab, short": partial(short.neighbor_list, positions, CUTOFF, cell=cell, batch=batch),
        }
        if cell is None or batch is not None:
            return ours
        peer = with_nvalchemi(positions, cell, None, method="cell_list")
        return {**ours, "nvalchemi (indices and shifts only)": peer}

    def largest(structure: Structure) -> Contenders:
        """Lockstep takes about two minutes over it."""
        _, positions, cell, *_ = tiled(structure, (3, 3, 3))
        return {"gpulab": partial(neighbor_list, positions, CUTOFF, cell=cell)}

    for name, system in counted_systems().items():
        yield Workload(f"counted, {name}", len(system[0]), partial(contenders, *system))
    water, solvated = protein_in_water()
    yield Workload(f"counted, {water}, tiled 3x3x3", 27 * len(solvated.numbers), partial(largest, solvated))
