"""Count each atom's pairs, and save where they were. The result's size is needed before it can be written."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import xyz
from gpulab.layers.neighbor_list.build import build_kernels
from gpulab.layers.neighbor_list.outputs import may_wait
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.neighbor_list.walk import HEADING_ROWS, walk_for
from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.memory import fits, memory_limit
from gpulab.layers.search.packs import load_wide
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import LONG_ROW, budget_of, charge

LEAST_ROWS, USUAL_ROWS, MOST_ROWS = 8, 44, 128  # saved for each atom. One that needs more is searched twice.
CHEAP_ROWS = 2**17  # for all atoms together
SAMPLE_ABOVE, SAMPLE = 2**17, 1024  # atoms
ROW_BYTES = 8


@per_precision
def count_kernels(dtype: torch.dtype) -> SimpleNamespace:
    Search: Any = build_kernels(dtype).Search
    start_walk, save_hits = walk_for(dtype).start_walk, walk_for(dtype).save_hits

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def sample_rows(first: int, search: Search, needed: wp.array[int]) -> None:
        """A thread for each of a few slots: how many rows does its atom fill?"""
        thread = first + wp.tid()
        label = load_wide(search.labels, thread * (search.labels.shape[0] // needed.shape[0]))
        needed[thread] = 0
        if budget_of(search.atoms.tally) >= 0:
            walk = start_walk(search, label[3], xyz(label))
            _hits, end = save_hits(search, walk, thread)
            needed[thread] = end - thread * search.saved_rows

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def count_neighbors(first: int, search: Search) -> None:
        """A thread for each slot: count its atom's pairs. The 32 threads of a warp then read the same few packs."""
        label, hits, rounds = load_wide(search.labels, first + wp.tid()), wp.int64(0), wp.int32(0)
        if budget_of(search.atoms.tally) < 0:
            return
        walk = start_walk(search, label[3], xyz(label))
        while not walk.finished and (hits <= LONG_ROW or hits - wp.int64(1) <= budget_of(search.atoms.tally)):
            found, _end = save_hits(search, walk, walk.atom)
            hits += wp.int64(found)
            rounds += 1
        if rounds > 1:  # the first rows were overwritten. A missing heading says so.
            search.saved[walk.atom * search.saved_rows] = wp.int64(0)
        pairs = wp.max(hits - wp.int64(not search.atoms.loop), wp.int64(0))  # one hit is the atom itself
        search.atoms.tally[walk.atom] = pairs
        charge(search.atoms.tally, pairs)

    return SimpleNamespace(sample=sample_rows, count=count_neighbors)


def make_room(search: Struct, atoms: int, rows: int, device: torch.device) -> None:
    """So many rows for each atom, or as many as fit in a quarter of the limit for a result."""
    if not fits(4 * atoms * rows * ROW_BYTES, device):
        rows = memory_limit(device)[0] // (4 * atoms * ROW_BYTES)
    rows = max(min(rows, MAX_ROWS // atoms), HEADING_ROWS + 1)
    search.set(saved_rows=rows, saved=allocate((atoms * rows,), torch.int64, device))


def rows_to_save(call: Call, search: Struct) -> int:
    """Few atoms get plenty. For many, that would waste memory on a gas, so we ask what they need."""
    count, device = len(call.positions), call.positions.device
    if count <= SAMPLE_ABOVE:
        return min(max(CHEAP_ROWS // count, USUAL_ROWS), MOST_ROWS)
    if call.max_pairs is not None and not may_wait(call):  # a row holds at least one pair, and usually several
        return min(call.max_pairs // count + LEAST_ROWS, MOST_ROWS)
    needed = torch.empty(SAMPLE, dtype=torch.int32, device=device)
    make_room(search, SAMPLE, MOST_ROWS, device)
    launch(count_kernels(call.positions.dtype).sample, SAMPLE, device, searching=True, search=search, needed=needed)
    return min(int(needed.max()) + 4, MOST_ROWS)  # a few more, for the atoms that were not asked


def count_pairs(call: Call, search: Struct) -> None:
    """Afterwards, the tally says where each atom's pairs end."""
    positions = call.positions
    make_room(search, len(positions), rows_to_save(call, search), positions.device)
    launch(count_kernels(positions.dtype).count, len(positions), positions.device, searching=True, search=search)
    search.atoms.tally[:-1].cumsum_(0)
