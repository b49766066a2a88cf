"""Every way to differentiate the neighbor list, against plain torch in float64 on all pairs and images."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from gpulab import NeighborList, neighbor_list
from tests.helpers import rand

CUTOFF = 1.9
POSITIONS = 2 * rand(5, 3, seed=1, dtype=torch.float64)
CELLS = 2 * torch.eye(3) + 0.5 * rand(2, 3, 3, dtype=torch.float64)
BATCH, PBC = torch.tensor([1, 0, 1, 0, 1]), torch.tensor([[True, True, False], [True, True, True]])
BOTH = 0, 1


def pair_energy(vectors, distances):
    """Zero for self loops and for padding."""
    return ((CUTOFF - distances) ** 3 * distances * (1 + vectors[..., 0] * vectors[..., 1])).sum()


def brute_force(positions, cell):
    shifts = torch.cartesian_prod(*[torch.arange(-2.0, 3)] * 3).double()
    i, j, image = torch.cartesian_prod(torch.arange(5), torch.arange(5), torch.arange(125)).T
    allowed = (BATCH[i] == BATCH[j]) & (shifts[image] * ~PBC[BATCH[i]] == 0).all(1) & ((i != j) | shifts[image].any(1))
    i, j, shifts = i[allowed], j[allowed], shifts[image[allowed]]
    vectors = positions[j] - positions[i] + torch.einsum("ea,eab->eb", shifts, cell.expand(2, 3, 3)[BATCH[i]])
    return pair_energy(vectors, vectors.square().sum(1).sqrt().clamp(max=CUTOFF))


def with_layer(device, **options):
    layer, pbc, batch = NeighborList(CUTOFF, **options), PBC.to(device), BATCH.to(device)
    return lambda positions, cell: pair_energy(*layer(positions.to(device), cell.to(device), pbc, batch)[2:4]).cpu()


def forward_mode(function):
    def derivative(positions, cell):
        with forward_ad.dual_level():
            duals = (forward_ad.make_dual(value, value.cos()) for value in (positions, cell))
            return forward_ad.unpack_dual(function(*duals)).tangent

    return derivative


def by_autograd(function):
    def derivative(*inputs):
        inputs = [value.clone().requires_grad_() for value in inputs]
        return torch.autograd.grad(function(*inputs), inputs)

    return derivative


def batched_backward(function):
    def rows(positions, cell):
        positions = positions.clone().requires_grad_()
        energy = checkpoint(function, positions, cell, use_reentrant=False)
        return vmap(lambda seed: torch.autograd.grad(energy, positions, seed))(torch.arange(3.0).double())

    return rows


def in_something_else(function):
    """`torch.func` follows a weight, and autograd the positions."""
    return by_autograd(lambda *inputs: grad(lambda weight: weight**2 * function(*inputs))(torch.tensor(3.0).double()))


TRANSFORMS = {
    "grad": lambda f: grad(f, BOTH),
    "jacrev": lambda f: jacrev(f, BOTH),
    "jacfwd": lambda f: jacfwd(f, BOTH),
    "hessian": lambda f: hessian(f, BOTH),
    "forward twice": lambda f: jacfwd(jacfwd(f, BOTH), BOTH),
    "reverse twice": lambda f: jacrev(jacrev(f, BOTH), BOTH),
    "forward mode": forward_mode,
    "autograd over grad": lambda f: by_autograd(lambda *inputs: grad(f)(*inputs).square().sum()),
    "vmap over a checkpoint's backward pass": batched_backward,
    "grad in something else": in_something_else,
    "checkpoint": lambda f: by_autograd(lambda *inputs: checkpoint(f, *inputs, use_reentrant=False)),
}
OPTIONS = [{}, {"skin": 0.4, "loop": True}, {"max_pairs": 90}, {"max_pairs": 90, "pad_index": 5, "loop": True}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("cell", [CELLS, CELLS[0]], ids=["two cells", "one cell"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, name, cell, options):
    found, expected = (TRANSFORMS[name](f)(POSITIONS, cell) for f in (with_layer(device, **options), brute_force))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["hessian", "checkpoint"])
def test_the_row_of_an_open_axis_reaches_no_derivative(device, name):
    cells = CELLS.where(PBC[:, :, None], torch.inf)
    expected = TRANSFORMS[name](brute_force)(POSITIONS, CELLS)
    torch.testing.assert_close(TRANSFORMS[name](with_layer(device))(POSITIONS, cells), expected)


@pytest.mark.parametrize("name", ["grad", "jacfwd", "checkpoint"])
def test_an_overflow_spoils_every_derivative(device, name):
    forces, stress = TRANSFORMS[name](with_layer(device, max_pairs=3, pad_index=0, on_overflow="nan"))(POSITIONS, CELLS)
    assert forces.isnan().all() and stress[PBC].isnan().all()


@pytest.mark.parametrize("name", ["grad", "jacfwd", "checkpoint"])
def test_autocast_rounds_nothing(device, name):
    with torch.autocast(device.type):
        found = TRANSFORMS[name](with_layer(device))(POSITIONS.float(), CELLS.float())
    torch.testing.assert_close(found, grad(brute_force, BOTH)(POSITIONS, CELLS), rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["grad", "checkpoint"])
def test_a_half_precision_gradient_is_summed_in_float32(device, name, dtype):
    def stretch(positions, cell):
        pairs = neighbor_list(positions, 4.0, cell=cell, half=True)
        return pairs.vectors[:, 0].float().where(pairs.edge_index[0] == 0, 0).sum()

    positions, cell = rand(1000, 3, dtype=dtype, device=device), 9 * torch.eye(3, dtype=dtype, device=device)
    forces, _ = TRANSFORMS[name](stretch)(positions, cell)
    assert forces[0, 0] == torch.tensor(-999, dtype=dtype)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_forces_of_many_frames_by_vmap(device):
    frames = POSITIONS + 0.3 * rand(3, 5, 3, dtype=torch.float64)
    forces = (vmap(grad(f), (0, None))(frames, CELLS) for f in (with_layer(device, max_pairs=90), brute_force))
    torch.testing.assert_close(*forces)


@pytest.mark.parametrize(
    "trace",
    [lambda f: make_fx(f)(POSITIONS + 1, CELLS), lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["make_fx", "compile"],
)
def test_forces_by_grad_can_be_traced(trace):
    forces = grad(with_layer("cpu", max_pairs=90, skin=0.3), BOTH)
    traced = trace(lambda positions, cell: forces(positions, cell))
    torch.testing.assert_close(traced(POSITIONS, CELLS), grad(brute_force, BOTH)(POSITIONS, CELLS))


class Energy(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.energy = with_layer("cpu", **options)

    def forward(self, positions, cell):
        return self.energy(positions, cell)


SAVED = {
    "trace": torch.jit.trace,
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"max_pairs": 90}], ids=str)
@pytest.mark.parametrize("save", SAVED)
def test_a_saved_search_has_every_derivative(save, options):
    saved = SAVED[save](Energy(**options), (POSITIONS + 1, CELLS))
    for transform in (by_autograd, *(TRANSFORMS[name] for name in ("forward mode", "jacfwd", "grad", "hessian"))):
        torch.testing.assert_close(*(transform(f)(POSITIONS, CELLS) for f in (saved, brute_force)))


def test_forces_by_grad_have_a_shape_on_meta_tensors():
    forces = grad(lambda positions: neighbor_list(positions, CUTOFF, max_pairs=8).distances.sum())
    assert forces(POSITIONS.to("meta")).shape == POSITIONS.shape
