"""The skin: search to `cutoff + skin` once, and then only test those pairs while no atom has moved half the skin."""

from typing import Any

import torch

from gpulab.layers.neighbor_derivatives import pair_gradients, save_pairs
from gpulab.layers.neighbor_op import neighbor_list_op
from gpulab.layers.neighbor_pairs import SHIFTED, Call, Candidates, anchored_atoms, filter_candidates
from gpulab.layers.search.launch import set_fields


def layout_of(call: Call) -> list[Any]:
    """What the candidates depend on, apart from the tensors' values."""
    values = call._replace(max_pairs=None)
    return [(value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value for value in values]


class Skin:
    """The candidates, and the call for which they were found."""

    def __init__(self, call: Call, thickness: float) -> None:
        self.call = Call._make(value.clone() if isinstance(value, torch.Tensor) else value for value in call)
        self.thickness = thickness
        reach = (call.cutoff + thickness) * (1 + 1e-5)  # rounding must not eat into the skin
        _, _, (i, j), self.shifts, _ = neighbor_list_op(*call._replace(cutoff=reach, max_pairs=None))
        self.numbers = j.add(i, alpha=2**32)  # `i << 32 | j`, as `write_record` stores a pair
        if call.cell is not None:
            self.numbers |= int(SHIFTED)

    def filter(self, call: Call, thickness: float) -> Any:
        """The outputs for `call`, or None if the candidates may be missing one of its pairs."""
        if (layout_of(call), thickness) != (layout_of(self.call), self.thickness):
            return None
        atoms = anchored_atoms(call, self.call.positions, leeway=thickness / 2)
        for now, then in ((call.cell, self.call.cell), (call.pbc, self.call.pbc), (call.batch, self.call.batch)):
            if now is not None and then is not None:
                same = now.isclose(then, rtol=0, atol=0, equal_nan=True)  # the row of an open axis may hold a NaN
                atoms.tally.tensor[-1:].masked_fill_(~same.all(), -1)
        candidates = Candidates()
        set_fields(candidates.records, numbers=self.numbers, shifts=self.shifts)
        return filter_candidates(call, atoms, candidates, len(self.numbers))


class SearchWithSkin(torch.autograd.Function):
    """Takes the op's arguments, and then the module that keeps the skin. The derivatives are the op's."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[torch.Tensor, ...]:
        call, layer = Call(*arguments[:-1]), arguments[-1]
        if outputs := layer._candidates and layer._candidates.filter(call, layer.skin):
            return outputs
        layer._candidates = skin = Skin(call, layer.skin)
        layer.searches += 1
        return skin.filter(call, layer.skin)

    setup_context = staticmethod(save_pairs)
    backward = staticmethod(pair_gradients)
