"""The short neighbor list meets the same oracles as the layer, within the limits that it states."""

import math
import runpy
from functools import partial

import ase.build
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import gpulab
from gpulab.lockstep import lockstep
from gpulab.short import neighbor_list as short
from gpulab.short.neighbor_list import neighbor_list
from gpulab.workbook import check_neighbors, check_periodic_neighbors, read_structure
from tests.helpers import assert_same, on_side_stream, rand, real_data, replayed
from tests.layers.neighbor_list.test_neighbor_list import CASES, both_ways, rows, small_crystals

DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
def test_known_traps(dtype, every_build):
    for case, (x, cutoff, diagonal, options, expected) in CASES.items():
        positions = torch.tensor([[value, 0, 0] for value in x], dtype=dtype, device=every_build).view(-1, 3)
        cell = diagonal and torch.tensor(diagonal, dtype=dtype, device=every_build).diag()
        batch = torch.tensor(options["batch"], device=every_build) if "batch" in options else None
        result = neighbor_list(positions, cutoff, cell=cell, pbc=options.get("pbc"), batch=batch)
        assert rows(result) == expected and result.num_pairs == len(expected), case
        assert [field.dtype for field in result] == [torch.int64, torch.int32, dtype, dtype, torch.int64]


def exact_vectors(result, positions, cells):
    """`cells` has each atom's cell."""
    i, j = result.edge_index
    return positions.double()[j] - positions.double()[i] + (result.shifts[:, :, None] * cells.double()[i]).sum(1)


def check_random_batch(device, sizes, cutoff, spread, dtype, seed):
    """Skewed cells of either hand, with open axes, and unwrapped atoms in any order."""
    count = len(sizes)
    sides = (torch.tensor(sizes)[:, None] + 1) ** (1 / 3) * (1.2 + rand(count, 3, seed=seed))
    sides *= (rand(count, 3, seed=seed + 1) - 0.3).sign()
    cells = ((torch.eye(3) + 0.6 * (rand(count, 3, 3, seed=seed + 2) - 0.5)) * sides[..., None]).to(device, dtype)
    pbc = rand(count, 3, seed=seed + 3) < 0.7
    batch = torch.arange(count).repeat_interleave(torch.tensor(sizes))[rand(sum(sizes), seed=seed).argsort()].to(device)
    fractions = spread * (rand(len(batch), 3, seed=seed + 4, dtype=dtype, device=device) - 0.3)
    positions = torch.einsum("na,nab->nb", fractions, cells[batch])
    search = partial(neighbor_list, positions, cutoff, cell=cells, pbc=pbc, batch=batch)

    result = search()
    i, j = result.edge_index
    assert torch.equal(batch[i], batch[j]) and (i.diff() >= 0).all() and (result.distances < cutoff).all()
    vectors, rounding = exact_vectors(result, positions, cells[batch]), max(3 * torch.finfo(dtype).eps * cutoff, 1e-13)
    torch.testing.assert_close(result.vectors.double(), vectors, rtol=0, atol=rounding)
    torch.testing.assert_close(result.distances.double(), vectors.norm(dim=1), rtol=0, atol=rounding)
    for system in batch.unique().tolist():
        local, here, atoms = (batch == system).cumsum(0) - 1, batch[i] == system, positions[batch == system]
        pairs = local[result.edge_index[:, here]]
        check_periodic_neighbors(pairs, result.shifts[here], atoms, cutoff, cells[system], pbc[system])

    loops = [[atom, atom, 0, 0, 0] for atom in range(len(batch))]
    half = [[i, j, *shift] for i, j, *shift in rows(result) if [j - i, *shift] > [0, 0, 0, 0]]
    assert both_ways(*half) == rows(result)
    assert rows(search(half=True, loop=seed % 2 == 0)) == sorted(half + loops * (seed % 2 == 0))
    assert rows(search(loop=True, max_pairs=len(i) + len(loops) + 1)) == sorted(rows(result) + loops)


def random_batches(*sizes):
    return given(
        sizes=st.lists(st.sampled_from(sizes), min_size=1, max_size=3),
        cutoff=st.sampled_from([0.5, 1.7, 3.5]),
        spread=st.sampled_from([0.2, 1, 4]),
        dtype=st.sampled_from(DTYPES),
        seed=st.integers(0, 10**6),
    )


@random_batches(0, 1, 2, 17, 100)
def test_random_batches_agree_with_ase(device, sizes, cutoff, spread, dtype, seed):
    check_random_batch(device, sizes, cutoff, spread, dtype, seed)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 15)
@random_batches(17, 40)
def test_random_batches_agree_with_ase_in_lockstep(cuda_compiler, sizes, cutoff, spread, dtype, seed):
    with lockstep():
        check_random_batch("cpu", sizes, cutoff, spread, dtype, seed)


def test_an_atom_with_more_candidates_than_its_saved_masks_hold(device):
    positions = rand(short.MASK_BITS * short.SAVED_MASKS + 100, 3, device=device)
    positions[:, 2] *= 0.1
    check_neighbors(neighbor_list(positions, 0.5).edge_index, positions, 0.5)


def test_no_two_bins_around_an_atom_share_a_bucket():
    """They are up to two steps apart along x and y, and six along z. The smallest table has 512 buckets."""
    steps = torch.cartesian_prod(*[torch.arange(-2, 3)] * 2)
    shares = (steps[steps.any(1)] * torch.tensor([int(short.SKIPS[axis]) for axis in (0, 1)])).sum(1) / 2**32
    assert ((shares - shares.round()).abs() * 512 > 6 + 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side, offset", [(4, 0), (5, -1000), (8192, -2), (8192, 8190)])
def test_a_grid_whose_distances_equal_the_cutoff(device, dtype, side, offset):
    """Whole numbers, so that brute force is exact."""
    grid = torch.cartesian_prod(*[torch.arange(4)] * 3) + offset
    shifts = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)
    squares = (grid[None, :, None] - grid[:, None, None] + side * shifts).square().sum(3)
    for cutoff, most in ((3, 8), (3 * (1 + 2 * torch.finfo(dtype).eps), 9)):
        i, j, image = ((squares > 0) & (squares <= most)).nonzero().T
        result = neighbor_list(grid.to(device, dtype), cutoff, cell=side * torch.eye(3).to(device, dtype))
        assert rows(result) == torch.cat([i[:, None], j[:, None], shifts[image]], 1).tolist()


@pytest.mark.parametrize("open_row", [0, 1e-3, 1e9, math.nan])
@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False), (False, False, False)])
def test_the_vector_of_an_open_axis_is_ignored(device, pbc, open_row):
    positions = 12 * rand(60, 3, device=device) - 6
    skewed = torch.tensor([[4, 0.5, 1], [-1.5, 2, 0.7], [0.3, 1, 5]], device=device)
    periodic = torch.tensor(pbc, device=device)[:, None]
    result = neighbor_list(positions, 3.0, cell=skewed.where(periodic, open_row), pbc=pbc)
    check_periodic_neighbors(result.edge_index, result.shifts, positions, 3.0, skewed, pbc)
    i, j = result.edge_index
    torch.testing.assert_close(result.vectors, positions[j] - positions[i] + result.shifts.float() @ skewed)


def test_a_huge_cell_rounds_no_pair_away(device):
    positions, cell = 4 * rand(400, 3, device=device) - 2, 9000 * torch.eye(3, device=device)
    result = neighbor_list(positions, 1.0, cell=cell)  # half of the atoms are wrapped to the far side
    check_neighbors(result.edge_index, positions, 1.0)
    far = neighbor_list(moved := positions + cell[0] * (positions[:, :1] < 0), 1.0, cell=cell)
    i, j = far.edge_index
    expected = moved.double()[j] - moved.double()[i] + far.shifts.double() @ cell.double()
    torch.testing.assert_close(far.vectors, expected.float())


def test_solvated_dhfr(device):
    structure = read_structure(real_data("periodic/5dfr_solv-cube_equil.pdb")).to(device)
    result = neighbor_list(structure.positions, 5.0, cell=structure.cell)
    check_neighbors(result.edge_index, structure.positions, 5.0, box=structure.cell.diag())


@pytest.mark.parametrize("pad_index, index, vector", [(None, -1, [0, 0, 0]), (7, 7, [3, 0, 0])])
@pytest.mark.parametrize("atoms", [0, 2])
def test_padding(device, atoms, pad_index, index, vector):
    positions = torch.eye(3, device=device)[:atoms].requires_grad_()
    edge_index, shifts, vectors, distances, num_pairs = neighbor_list(positions, 3, max_pairs=5, pad_index=pad_index)
    assert num_pairs == atoms and edge_index[:, atoms:].tolist() == [[index] * (5 - atoms)] * 2 and not shifts.any()
    assert vectors[atoms:].tolist() == [vector] * (5 - atoms) and (distances[atoms:] == 3).all()
    assert not torch.autograd.grad(vectors[atoms:].sum() + distances[atoms:].sum(), positions)[0].any()


def energy(positions, cell, batch, **options):
    pairs = neighbor_list(positions, 1.9, cell=cell, batch=batch, **options)
    return ((pairs.distances - 1.9).sin().square() + pairs.vectors[:, 0] * pairs.vectors[:, 1]).sum()


def energy_by_brute_force(positions, cell, batch):
    shifts = torch.cartesian_prod(*[torch.arange(-4.0, 5).to(positions)] * 3)
    vectors = positions[None, :, None] - positions[:, None, None] + (shifts @ cell.expand(2, 3, 3))[batch, None]
    distances = vectors.detach().norm(dim=3)
    vectors = vectors[(distances > 0) & (distances < 1.9) & (batch[:, None] == batch)[..., None]]
    return ((vectors.norm(dim=1) - 1.9).sin().square() + vectors[:, 0] * vectors[:, 1]).sum()


def derivatives(function, positions, cell, batch, order=2):
    inputs = positions.clone().requires_grad_(), cell.clone().requires_grad_()
    first = torch.autograd.grad(function(*inputs, batch), inputs, create_graph=order == 2)
    return first if order == 1 else first + torch.autograd.grad(sum(slope.square().sum() for slope in first), inputs)


@pytest.mark.parametrize("max_pairs", [None, 90])
@pytest.mark.parametrize("shared_cell", [False, True])
def test_first_and_second_derivatives(device, max_pairs, shared_cell):
    positions, cells, batch = small_crystals(device)
    inputs = positions, cells[0] if shared_cell else cells, batch
    ours = derivatives(partial(energy, max_pairs=max_pairs), *inputs)
    torch.testing.assert_close(ours, derivatives(energy_by_brute_force, *inputs))


def test_autocast_rounds_nothing(device):
    positions, cells, batch = small_crystals(device)
    with torch.autocast(device.type):
        ours = derivatives(energy, positions.float(), cells.float(), batch, order=1)
    expected = derivatives(energy_by_brute_force, positions, cells, batch, order=1)
    torch.testing.assert_close(ours, [slope.float() for slope in expected], rtol=0, atol=2e-5)


def test_derivatives_are_finite_at_distance_zero(device):
    positions, cells, batch = small_crystals(device)
    slopes = derivatives(partial(energy, loop=True), positions[[0, 1, 0, 1, 4]], cells, batch)
    assert all(slope.isfinite().all() and slope.any() for slope in slopes)


@pytest.mark.parametrize("moving", [0, 1])
def test_forward_mode_is_refused(moving):
    inputs = list(small_crystals("cpu"))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward mode"):
        inputs[moving] = forward_ad.make_dual(inputs[moving], torch.ones_like(inputs[moving]))
        energy(*inputs)


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.grad, torch.func.hessian])
def test_a_transform_that_would_drop_derivatives_is_refused(transform):
    with pytest.raises(RuntimeError, match="no forward mode|functorch transforms"):
        transform(energy)(*small_crystals("cpu"))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("slots_each", [None, 30])
def test_compiled_in_one_graph(device, dynamic, slots_each):
    def function(positions, cell, batch):
        return energy(positions, cell, batch, max_pairs=slots_each and slots_each * positions.shape[0])

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    positions, cells, batch = small_crystals(device)
    for atoms in (5, 4) if dynamic else (5,):
        inputs = positions[:atoms].clone(), cells, batch[:atoms].clone()
        with torch.compiler.set_stance("default" if atoms == 5 else "fail_on_recompile"):
            ours = derivatives(compiled, *inputs, order=1)
        torch.testing.assert_close(ours, derivatives(energy_by_brute_force, *inputs, order=1))


def test_forward_mode_is_refused_around_another_transform():
    positions, cells, batch = small_crystals("cpu")
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jacfwd(lambda x: torch.func.grad(lambda k: k * energy(x, cells, batch))(torch.ones(())))(positions)


def test_strided_and_narrow_inputs(device):
    positions, cells, batch = small_crystals(device)
    strided = positions.T.contiguous().T, cells.mT.contiguous().mT, batch.to(torch.uint8).repeat_interleave(2)[::2]
    torch.testing.assert_close(energy(*strided), energy_by_brute_force(positions, cells, batch))


def test_a_batch_of_no_systems(device):
    positions, cells = torch.zeros(3, 0, device=device).T, torch.zeros(0, 3, 3, device=device, requires_grad=True)
    result = neighbor_list(positions, 1, cell=cells, batch=positions[:, 0].long())
    assert result.edge_index.shape == (2, 0)
    assert torch.autograd.grad(result.distances.sum(), cells)[0].shape == (0, 3, 3)


def test_copies_live_beside_each_other_and_the_package():
    copies = [runpy.run_path(short.__file__, run_name=name) for name in ("pasted", "my.copy-2", "pasted")]
    assert len({short.OP_NAMESPACE, *(copy["OP_NAMESPACE"] for copy in copies)}) == 3
    for search in (*(copy["neighbor_list"] for copy in copies), neighbor_list, gpulab.neighbor_list):
        positions = torch.eye(3)[:2].requires_grad_()
        search(positions, 2).distances.square().sum().backward()
        torch.testing.assert_close(positions.grad, torch.tensor([[4.0, -4, 0], [-4, 4, 0]]))


@pytest.mark.parametrize("name, most_instructions", [("DHFR", 700), ("silicon", 800)])
def test_counted_work(cuda_compiler, name, most_instructions):
    if name == "DHFR":
        positions, cell = read_structure(real_data("molecules/dhfr.pdb")).positions, 62.23 * torch.eye(3)
    else:
        crystal = ase.build.bulk("Si", cubic=True).repeat(2)
        positions, cell = torch.tensor(crystal.positions).float(), torch.tensor(crystal.cell.array).float()
    with lockstep(check=False) as run:
        neighbor_list(positions, 5.0, cell=cell)
    assert run.total.launches == 5 and run.total.instructions <= most_instructions * len(positions)
    assert run.kernels["visit_neighbors"].float64_instructions <= (1 if name == "DHFR" else 7) * len(positions)


def test_side_stream(cuda):
    points = rand(3000, 3, device=cuda)
    check_neighbors(on_side_stream(lambda p: neighbor_list(p, 0.1), points).edge_index, points, 0.1)


def test_a_cuda_graph_captures_a_fixed_shape(cuda):
    points, cell = rand(300, 3, device=cuda), torch.eye(3, device=cuda)
    search = partial(neighbor_list, points, 0.1, cell=cell, max_pairs=999)
    result = replayed(search, [points], [rand(300, 3, seed=1, device=cuda)])
    check_neighbors(result.edge_index[:, : result.num_pairs], points, 0.1, box=cell.diag())
    assert_same(result, search())


P, C, B = rand(4, 3), torch.eye(3), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"positions": P.half()}, "positions must be a float32 or float64"),
        ({"positions": P.numpy()}, "positions must be a float32 or float64"),
        ({"positions": P[:, :2]}, r"shape \(N, 3\)"),
        ({"positions": P + 10_000}, "10,000 cutoffs"),
        ({"positions": P * math.nan}, "must be finite"),
        ({"positions": rand(100_000, 3), "cutoff": 2}, "candidates. Check the cutoff's unit"),
        ({"positions": rand(5480, 3), "cutoff": 6}, "do not fit in 30,000,000 slots"),
        ({"cutoff": -1}, "cutoff must be"),
        ({"cutoff": None}, "cutoff must be"),
        ({"cutoff": torch.tensor(1.0)}, "cutoff must be"),
        ({"cell": C, "pbc": [True, False]}, "pbc must be"),
        ({"cell": C, "pbc": [20.0, 20.0, 20.0]}, "pbc must hold only"),
        ({"cell": C, "pbc": [1, math.nan, 0]}, "pbc must hold only"),
        ({"cell": C, "pbc": -1}, "pbc must hold only"),
        ({"cell": C.to("meta"), "max_pairs": 99}, "must be on cpu"),
        ({"batch": B.to("meta"), "max_pairs": 99}, "must be on cpu"),
        ({"cell": C[0]}, "cell must be a torch.float32"),
        ({"cell": C.double()}, "cell must be a torch.float32"),
        ({"cell": 0 * C}, "thick"),
        ({"cell": 0.09 * C, "pbc": [False, True, False]}, "thick"),
        ({"cell": C[[0, 0, 2]], "pbc": [True, True, False]}, "thick"),
        ({"cell": C * C[0], "pbc": [True, True, False]}, "thick"),
        ({"cell": C * math.nan}, "cell must be finite"),
        ({"cell": 1e5 * C}, "10,000 cutoffs"),
        ({"pbc": True}, "needs a cell"),
        ({"cell": C.expand(2, 3, 3)}, "several cells need one"),
        ({"cell": C[None], "batch": B}, "each one's cell"),
        ({"batch": B.float()}, "batch must be an integer"),
        ({"batch": -B}, "batch must name"),
        ({"batch": B * 10**6}, "999,999"),
        ({"cutoff": 2, "max_pairs": 11}, "pairs do not fit in 11 slots"),
        ({"max_pairs": 0}, "max_pairs must be"),
        ({"max_pairs": 2**28}, "max_pairs must be 1 to 250,000,000"),  # a row's stride would overflow
        ({"max_pairs": 99, "pad_index": -1}, "pad_index at least 0"),
    ],
)
def test_it_enforces_its_limits(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        neighbor_list(**{"positions": P, "cutoff": 1, **change})
