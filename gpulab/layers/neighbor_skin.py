"""The skin: search to `cutoff + skin` once, and then test only those candidates for as long as none can be missing."""

from typing import Any

import torch

from gpulab.layers.lattice import fill_lattices
from gpulab.layers.neighbor_anchors import anchor_kernels
from gpulab.layers.neighbor_derivatives import detached, pair_gradients, save_pairs
from gpulab.layers.neighbor_op import neighbor_list_op
from gpulab.layers.neighbor_order import pair_order
from gpulab.layers.neighbor_pairs import SHIFTED, Call, Candidates, fill_atoms, pair_kernels, write_kept
from gpulab.layers.search.cpu import allocate
from gpulab.layers.search.launch import launch, set_fields


def layout_of(call: Call, thickness: float) -> list[Any]:
    """What a skin depends on, apart from the tensors' values. Its scratch memory belongs to one CUDA stream."""
    stream = torch.cuda.current_stream(call.positions.device) if call.positions.is_cuda else None
    values = *call, thickness, stream
    return [(value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value for value in values]


def find_candidates(call: Call, reach: float) -> tuple[Candidates, torch.Tensor]:
    """And their vectors. They are sorted here, so that a step need not sort: wrapping keeps their order."""
    wider = call._replace(cutoff=reach * (1 + 1e-5), max_pairs=None)  # rounding must not eat into the skin
    vectors, _, (i, j), shifts, _ = neighbor_list_op(*wider)
    numbers = j.add(i, alpha=2**32)  # `i << 32 | j`, as `write_record` stores a pair
    order = pair_order(numbers, shifts)
    candidates = set_fields(Candidates(), jumps=shifts.new_empty(len(call.positions), 4))
    if call.cell is not None:
        numbers |= int(SHIFTED)
        candidates.wrapped = True
        set_fields(candidates.records, shifts=shifts.index_select(0, order))
    set_fields(candidates.records, numbers=numbers.index_select(0, order))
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
        self.atoms, self.anchors = pair_kernels(positions.dtype).Atoms(), anchor_kernels(positions.dtype).Anchors()
        fill_atoms(self.atoms, self.call, tally_rows=1)
        moves = positions.new_empty(len(positions), 4)
        set_fields(self.anchors, skin=thickness, positions=positions, vectors=vectors, moves=moves)
        if call.pbc is not None:
            set_fields(self.anchors, cells=self.atoms.cells.tensor.clone())
            fill_lattices(self.anchors.lattices, self.anchors.cells.tensor, call.pbc, reach, positions.dtype)

    def filter(self, call: Call) -> Any:
        """The outputs for `call`, or None if the candidates may be missing one of its pairs."""
        given, kernels = call.positions, anchor_kernels(call.positions.dtype)
        for now, then in ((call.pbc, self.call.pbc), (call.batch, self.call.batch)):
            if now is not None and then is not None:
                self.atoms.tally.tensor.masked_fill_(now.ne(then).any(), -1)
        if call.cell is not None and call.pbc is not None:
            self.atoms.cells.tensor.copy_(call.cell.where(call.pbc[:, :, None], 0))
        structs = {"atoms": self.atoms, "anchors": self.anchors, "candidates": self.candidates}
        launch(kernels.follow, len(given), given.device, given=given, **structs)
        keep = allocate((self.anchors.vectors.size,), torch.bool, given.device)
        launch(kernels.test, len(keep), given.device, brief=True, keep=keep, **structs)
        return write_kept(call, self.atoms, self.candidates, keep)


class SearchWithSkin(torch.autograd.Function):
    """Takes the op's arguments, and then the module that keeps the skin. The derivatives are the op's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        call, layer = Call(*arguments[:-1]), arguments[-1]
        # Taken out while in use, so that another thread cannot write to its scratch memory.
        skin, outputs = vars(layer).pop("_candidates", None), None
        if skin is not None and skin.layout == layout_of(call, layer.skin):
            outputs = skin.filter(call)
        if outputs is None:
            skin = Skin(call, layer.skin)
            layer.searches += 1
            outputs = skin.filter(call)
        layer._candidates = skin
        save_pairs(ctx, call, outputs)
        return outputs

    backward = staticmethod(pair_gradients)
