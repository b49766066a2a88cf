"""A short simulation of solid argon, whose cell changes and whose atoms are wrapped at every step."""

import ase.build
import torch

from gpulab import neighbor_list

EPSILON, SIGMA, MASS = 0.0104, 3.4, 39.95  # eV, A and u
TIME_STEP = 5 / 10.18  # 5 fs, in the unit of time that those three imply
BOLTZMANN = 8.617e-5  # eV/K


def argon_at_constant_pressure(steps: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The positions and the cell at each step, for 256 atoms that settle near 80 K, with Berendsen's barostat."""
    atoms = ase.build.bulk("Ar", "fcc", a=5.26, cubic=True).repeat(4)
    positions, side = torch.tensor(atoms.positions).float(), torch.tensor(atoms.cell[0, 0]).float()
    noise = torch.randn(positions.shape, generator=torch.Generator().manual_seed(0))
    velocities, frames = noise * (BOLTZMANN * 160 / MASS) ** 0.5, []  # half of the heat goes into the potential
    for _ in range(steps):
        frames.append((positions, side * torch.eye(3)))
        (i, _j), _shifts, vectors, distances, _count = neighbor_list(positions, 8.0, cell=frames[-1][1])
        push = 24 * EPSILON * (2 * (SIGMA / distances) ** 12 - (SIGMA / distances) ** 6)  # the force times the distance
        forces = torch.zeros_like(positions).index_add(0, i, -vectors * (push / distances**2)[:, None])
        velocities += TIME_STEP * forces / MASS
        pressure = (MASS * velocities.square().sum() + push.sum() / 2) / (3 * side**3)
        growth = 1 + 0.2 * pressure  # towards zero pressure, within about 100 steps
        side = side * growth
        positions = ((positions + TIME_STEP * velocities) * growth).remainder(side)
    return frames
