"""Write the pairs that were counted: their atoms, shifts, vectors and distances."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import atoms_struct, pair_vector_for
from gpulab.layers.neighbor_list.build import build_kernels, wraps_of
from gpulab.layers.neighbor_list.formula import is_zero
from gpulab.layers.neighbor_list.outputs import Outputs, count_rows, new_pairs, output_kernels, rows_used, write_pair
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.neighbor_list.records import Records, read_record, read_row, write_record
from gpulab.layers.neighbor_list.walk import HEADING, HEADING_ROWS, walk_for
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.masks import LANES, take_lane
from gpulab.layers.search.packs import load, load_wide
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import pairs_of


@per_precision
def write_kernels(dtype: torch.dtype, as_records: bool) -> SimpleNamespace:
    """With `as_records`, the first kernel leaves a record in each row, for the second to complete in place."""
    Atoms: Any = atoms_struct(dtype)
    Search: Any = build_kernels(dtype).Search
    Pairs: Any = output_kernels(dtype).Pairs
    Walk = walk_for(dtype).Walk
    start_walk, save_hits, pair_vector = walk_for(dtype).start_walk, walk_for(dtype).save_hits, pair_vector_for(dtype)

    @wp.func
    def list_saved(search: Search, i: int, end_row: int, out: Pairs, pair: int, end: int) -> int:
        """Turn an atom's saved hits into pairs, and return the next free one. One flat loop keeps a warp in step."""
        row, pack, hits = i * search.saved_rows, wp.int32(0), wp.int32(0)
        x, y, z = wp.int32(0), wp.int32(0), wp.int32(0)  # the shift in the last heading
        while pair < end:
            if hits == 0:
                if row == end_row:
                    break
                pack, hits = read_row(search.saved, row)
                if hits == HEADING:
                    x = pack
                    y, z = read_row(search.saved, row + 1)
                    row += HEADING_ROWS
                    pack, hits = read_row(search.saved, row)
                row += 1
            label = load_wide(search.labels, LANES * pack + take_lane(hits))
            j, shift = label[3], wp.vec3i(x - label[0], y - label[1], z - label[2])
            if j == i and is_zero(shift) and not search.atoms.loop:
                continue
            if wp.static(as_records):
                write_record(Records(out.j, out.shifts), pair, i, j, shift)
            else:
                write_pair(out, pair, i, j, shift, pair_vector(search.atoms, i, j, shift))
            pair += 1
        return pair

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def list_neighbors(first: int, search: Search, out: Pairs) -> None:
        """A thread for each atom."""
        i = first + wp.tid()
        pair, end = pairs_of(search.atoms.tally, i)
        if pair == end or (out.padded and rows_used(search.atoms.tally, out) < 0):
            return
        overwritten = int(load(search.saved, i * search.saved_rows)) != HEADING
        walk, end_row = Walk(), (i + 1) * search.saved_rows
        if overwritten:  # so search again, a round at a time
            walk = start_walk(search, i, wraps_of(search, i))
        while pair < end:
            if overwritten:
                _hits, end_row = save_hits(search, walk, i)
            pair = list_saved(search, i, end_row, out, pair, end)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def write_pairs(first: int, atoms: Atoms, out: Pairs) -> None:
        """A thread for each pair, so that neighboring threads write neighboring rows of each output."""
        row = first + wp.tid()
        if not out.padded or row < rows_used(atoms.tally, out):
            i, j, shift = read_record(Records(out.j, out.shifts), row)
            write_pair(out, row, i, j, shift, pair_vector(atoms, i, j, shift))

    return SimpleNamespace(list=list_neighbors, write=write_pairs if as_records else None)


def write_counted(call: Call, search: Struct) -> Outputs | None:
    """The pairs that `count_pairs` found, or None if it gave up."""
    tally, device = search.atoms.tally, call.positions.device
    if (rows := count_rows(call, tally)) is None:
        return None
    as_records = path_for(device).thread_per_pair
    kernels, (outputs, out) = write_kernels(call.positions.dtype, as_records), new_pairs(call, tally, rows)
    launch(kernels.list, len(call.positions), device, searching=True, search=search, out=out)
    if as_records:
        launch(kernels.write, rows, device, atoms=search.atoms, out=out)
    return outputs
