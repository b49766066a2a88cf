"""The skin: search to `cutoff + skin` once, and then test only those candidates for as long as none can be missing."""

import functools
from typing import Any

import torch

from gpulab.layers.neighbor_list.anchors import anchor_kernels
from gpulab.layers.neighbor_list.atoms import add_copies, fill_atoms
from gpulab.layers.neighbor_list.derivatives import detached
from gpulab.layers.neighbor_list.few_atoms import has_few_atoms
from gpulab.layers.neighbor_list.lattice import fill_lattices
from gpulab.layers.neighbor_list.op import find_pairs
from gpulab.layers.neighbor_list.order import pair_order, suits_a_skin
from gpulab.layers.neighbor_list.outputs import Outputs, count_rows, new_pairs
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.neighbor_list.records import SHIFTED
from gpulab.layers.search.devices import current_stream, path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import new_tally


def layout_of(call: Call, thickness: float) -> list[object]:
    """What a skin depends on, apart from the tensors' values. Its scratch memory belongs to one CUDA stream."""
    values = *call, thickness, current_stream(call.positions.device)
    return [(value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value for value in values]


def find_candidates(anchors: Struct, call: Call, reach: float) -> None:
    """They are sorted here, so that a step need not sort: wrapping keeps their order."""
    wider = call._replace(cutoff=reach * (1 + 1e-5), max_pairs=None, ordered=False)  # a little more, for rounding
    vectors, _, (i, j), shifts, _ = find_pairs(wider)
    numbers = j.add(i, alpha=2**32)  # `i << 32 | j`, as `write_record` stores a pair
    order = pair_order(numbers, shifts)
    if call.cell is not None:
        numbers |= SHIFTED % 2**32
        anchors.candidates.shifts = shifts.index_select(0, order)
    anchors.candidates.atoms = numbers.index_select(0, order)
    anchors.vectors = vectors.index_select(0, order)


class Skin:
    """The candidates, and a copy of the call for which they were found. It keeps the kernels' struct too: in a small
    system, filling it takes longer than the kernels do."""

    @torch.inference_mode(False)  # or a later call outside that mode could not write to the scratch memory
    def __init__(self, call: Call, thickness: float) -> None:
        self.layout = layout_of(call, thickness)
        call = Call._make(value.clone() if isinstance(value, torch.Tensor) else value for value in detached(call))
        positions, count = call.positions, len(call.positions)
        self.anchors = anchors = Struct(anchor_kernels(positions.dtype).Anchors(), skin=thickness)
        find_candidates(anchors, call, call.cutoff + thickness)
        fill_atoms(anchors.atoms, call, new_tally(1, 0, positions.device))
        add_copies(anchors.atoms, call)
        anchors.set(moves=positions.new_empty(count, 4), jumps=positions.new_empty(count, 4, dtype=torch.int32))
        if call.cell is not None:
            fill_lattices(anchors.lattices, anchors.atoms)

    def filter(self, call: Call) -> Outputs | None:
        """The outputs for `call`, or None if the candidates may be missing one of its pairs."""
        positions, cell, pbc, batch, *_ = call
        anchors, tally, device = self.anchors, self.anchors.atoms.tally, positions.device
        kernels, path = anchor_kernels(positions.dtype), path_for(device)
        cells = None if cell is None else cell.reshape(-1, 3, 3)
        run = functools.partial(launch, device=device, anchors=anchors)
        run(kernels.follow, len(positions), positions=positions, cells=cells, pbc=pbc, batch=batch)
        keep = allocate((len(anchors.vectors),), torch.bool, device)
        run(kernels.test, len(keep), brief=True, keep=keep)
        tally[:1].fill_(path.count_true(keep))
        if (rows := count_rows(call, tally)) is None:
            return None
        outputs, out = new_pairs(call, tally, rows)
        run(kernels.write, rows, brief=True, kept=path.true_rows(keep, rows), out=out)
        return outputs


def find_with_skin(layer: Any, call: Call) -> Outputs:
    """`layer` is the module that keeps the skin. Where a fresh search is quicker, it keeps none."""
    # Taken out while in use, so that another thread cannot write to its scratch memory.
    skin = vars(layer).pop("_candidates", None)
    if skin is None or skin.layout != layout_of(call, layer.skin):
        layer.searches += 1
        outputs = find_pairs(call)
        if not has_few_atoms(call) and suits_a_skin(call, outputs):
            layer._candidates = Skin(call, layer.skin)
        return outputs
    kept = skin.filter(call)
    if was_stale := kept is None:
        skin = Skin(call, layer.skin)
        kept = skin.filter(call)
    assert kept is not None  # no atom has moved since that search
    if not suits_a_skin(call, kept):  # the pairs have grown too many
        return find_with_skin(layer, call)
    layer.searches += was_stale
    layer._candidates = skin
    return kept
