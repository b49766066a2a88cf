"""Awkward systems of atoms, for the recipes that fill in another library's list of pairs."""

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule

CUTOFF = 4.0


def structures():
    unwrapped = bulk("Cu", cubic=True)
    unwrapped.positions[1] += [3, -2, 1] @ unwrapped.cell
    sheared = bulk("Si") * (2, 1, 1)
    sheared.set_cell(sheared.cell @ [[1, 0.3, 0], [0, 1, -0.2], [0.1, 0, 1]], scale_atoms=True)
    systems = {
        "cell under the cutoff": bulk("Cu"),
        "sheared": sheared,
        "unwrapped": unwrapped,
        "slab with hardly any vacuum": fcc111("Cu", (2, 1, 2), vacuum=0.5),
        "slab with a zero vector": fcc111("Cu", (2, 1, 2)),
        "wire": Atoms("Si2", [[0, 0, 0], [1.5, 1.2, 1.3]], cell=[3, 2.6, 3], pbc=[False, True, False]),
        "molecule without a cell": molecule("H2O"),
        "molecule in a tight box": molecule("H2O2", vacuum=1),
        "lone atom": Atoms("H"),
    }
    for system in systems.values():
        system.rattle(0.05)
    return systems


def sorted_rows(edge_index, shifts):
    """The pairs as rows of `i`, `j` and the shift, in an order that does not depend on the search."""
    return sorted(np.c_[torch.as_tensor(edge_index).T.cpu(), torch.as_tensor(shifts).cpu()].tolist())
