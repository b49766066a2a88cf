"""One order for the pairs, however they were found: by `i`, then by `j`, then by the shift.

A skin needs it. Checkpointing runs a call again after the candidates have changed, and must get the same rows.
"""

import torch

from gpulab.layers.neighbor_list.outputs import Outputs, may_wait
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.devices import path_for


def suits_a_skin(call: Call, outputs: Outputs) -> bool:
    """Otherwise a skin would cost more than it saves. Every call then searches afresh, and needs no sort."""
    if not may_wait(call):
        return False
    _, distances, *_, num_pairs = outputs
    pairs = len(distances) if call.max_pairs is None else int(num_pairs)
    return pairs <= path_for(distances.device).skin_pairs


def pair_order(keys: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """The permutation that sorts the pairs. `keys` is `i << 32 | j`."""
    in_order, order = keys.sort(stable=True)
    if (in_order[1:] == in_order[:-1]).any():  # only in a small cell do two atoms pair up more than once
        for column in (shifts[:, 2], shifts[:, 1], shifts[:, 0], keys):
            order = order[column[order].sort(stable=True).indices]
    return order


def sort_pairs(outputs: Outputs) -> None:
    """In place. Unused slots stay last."""
    vectors, distances, (i, j), shifts, num_pairs = outputs
    used = [values[: int(num_pairs)] for values in (i, j, shifts, vectors, distances)]
    order = pair_order(used[0] << 32 | used[1], used[2])
    for values in used:
        values.copy_(values.index_select(0, order))
