"""The skin: search to `cutoff + skin` once, and then test only those candidates for as long as none can be missing."""

import functools
from typing import Any

import torch

from gpulab.layers.neighbor_list.anchors import anchor_kernels
from gpulab.layers.neighbor_list.build import fill_atoms
from gpulab.layers.neighbor_list.derivatives import detached, pair_gradients, save_pairs
from gpulab.layers.neighbor_list.lattice import fill_lattices
from gpulab.layers.neighbor_list.op import neighbor_list_op
from gpulab.layers.neighbor_list.order import pair_order
from gpulab.layers.neighbor_list.pairs import SHIFTED, Candidates, atoms_struct
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.neighbor_list.write import Outputs, write_kept
from gpulab.layers.search.devices import current_stream
from gpulab.layers.search.launch import launch
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct


def layout_of(call: Call, thickness: float) -> list[object]:
    """What a skin depends on, apart from the tensors' values. Its scratch memory belongs to one CUDA stream."""
    values = *call, thickness, current_stream(call.positions.device)
    return [(value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value for value in values]


def find_candidates(call: Call, reach: float) -> tuple[Struct, torch.Tensor]:
    """And their vectors. They are sorted here, so that a step need not sort: wrapping keeps their order."""
    wider = call._replace(cutoff=reach * (1 + 1e-5), max_pairs=None)  # rounding must not eat into the skin
    vectors, _, (i, j), shifts, _ = neighbor_list_op(*wider)
    numbers = j.add(i, alpha=2**32)  # `i << 32 | j`, as `write_record` stores a pair
    order = pair_order(numbers, shifts)
    candidates = Struct(Candidates(), jumps=shifts.new_empty(len(call.positions), 4))
    if call.cell is not None:
        numbers |= int(SHIFTED)
        candidates.wrapped = True
        candidates.records.shifts = shifts.index_select(0, order)
    candidates.records.numbers = numbers.index_select(0, order)
    return candidates, vectors.index_select(0, order)


class Skin:
    """The candidates, and a copy of the call for which they were found. It keeps the kernels' structs too: in a small
    system, filling them takes longer than the kernels do."""

    @torch.inference_mode(False)  # or a later call outside that mode could not write to the scratch memory
    def __init__(self, call: Call, thickness: float) -> None:
        self.layout = layout_of(call, thickness)
        self.call = Call._make(value.clone() if isinstance(value, torch.Tensor) else value for value in detached(call))
        positions, reach = self.call.positions, call.cutoff + thickness
        self.candidates, vectors = find_candidates(self.call, reach)
        self.atoms = Struct(atoms_struct(positions.dtype)())
        fill_atoms(self.atoms, self.call, tally_rows=1)
        self.anchors = Struct(anchor_kernels(positions.dtype).Anchors(), skin=thickness, positions=positions)
        self.anchors.set(vectors=vectors, moves=positions.new_empty(len(positions), 4))
        if call.pbc is not None:
            self.anchors.cells = self.atoms.cells.clone()
            fill_lattices(self.anchors.lattices, self.anchors.cells, call.pbc, reach, positions.dtype)

    def filter(self, call: Call) -> Outputs | None:
        """The outputs for `call`, or None if the candidates may be missing one of its pairs."""
        given, kernels = call.positions, anchor_kernels(call.positions.dtype)
        for now, then in ((call.pbc, self.call.pbc), (call.batch, self.call.batch)):
            if now is not None and then is not None:
                self.atoms.tally.masked_fill_(now.ne(then).any(), -1)
        if call.cell is not None and call.pbc is not None:
            self.atoms.cells.copy_(call.cell.where(call.pbc[:, :, None], 0))
        run = functools.partial(launch, atoms=self.atoms, anchors=self.anchors, candidates=self.candidates)
        run(kernels.follow, len(given), given.device, given=given)
        keep = allocate((len(self.anchors.vectors),), torch.bool, given.device)
        run(kernels.test, len(keep), given.device, brief=True, keep=keep)
        return write_kept(call, self.atoms, self.candidates, keep)


class SearchWithSkin(torch.autograd.Function):
    """Takes the op's arguments, and then the module that keeps the skin. The derivatives are the op's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        call, layer = Call(*arguments[:-1]), arguments[-1]
        # Taken out while in use, so that another thread cannot write to its scratch memory.
        skin, outputs = vars(layer).pop("_candidates", None), None
        if skin is not None and skin.layout == layout_of(call, layer.skin):
            outputs = skin.filter(call)
        if outputs is None:
            skin = Skin(call, layer.skin)
            layer.searches += 1
            outputs = skin.filter(call)
        assert outputs is not None  # no atom has moved since that search
        layer._candidates = skin
        save_pairs(ctx, call, outputs)
        return outputs

    backward = staticmethod(pair_gradients)
