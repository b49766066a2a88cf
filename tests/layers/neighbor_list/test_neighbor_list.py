import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from gpulab import NeighborList, neighbor_list
from gpulab.layers.neighbor_list.op import neighbor_list_op
from gpulab.workbook import check_neighbors, check_periodic_neighbors, read_structure
from tests.helpers import assert_same, on_side_stream, rand, real_data, replayed


def rows(result):
    pairs = torch.cat([result.edge_index.T, result.shifts], 1)
    return sorted(pairs[pairs[:, 0] >= 0].tolist())


def both_ways(*pairs):
    return sorted([*map(list, pairs), *([j, i, -a, -b, -c] for i, j, a, b, c in pairs)])


ONE_PAIR = both_ways((0, 1, 0, 0, 0))
OWN_IMAGES = [[0, 0, *shift] for shift in itertools.product((-1, 0, 1), repeat=3) if sum(map(abs, shift)) in (1, 2)]
CASES = {  # x coordinates, cutoff, the cell's diagonal, options, pairs
    "unsorted batch": (
        [0, 0.1, 0.2, 0.3],
        1,
        None,
        {"batch": [0, 1, 0, 1]},
        both_ways((0, 2, 0, 0, 0), (1, 3, 0, 0, 0)),
    ),
    "negative coordinates": ([-9, -8.5, -3], 1, None, {}, ONE_PAIR),
    "at the cutoff": ([0, 2], 2, None, {}, []),
    "never wrapped": ([0.5, 39.5], 1.5, [10] * 3, {}, both_ways((0, 1, -4, 0, 0))),
    "no periodic axis": ([0, 1.5], 2, [1] * 3, {"pbc": [False] * 3}, ONE_PAIR),
    "slab": ([0], 3.5, [3, 3, 0], {"pbc": [True, True, False]}, both_ways((0, 0, 1, 0, 0), (0, 0, 0, 1, 0))),
    "own images": ([0], 3, [2] * 3, {}, OWN_IMAGES),
    "two images of one atom": ([0, 1.4], 1.7, [3] * 3, {}, both_ways((0, 1, -1, 0, 0), (0, 1, 0, 0, 0))),
    "coincident": ([1, 1], 1, None, {}, ONE_PAIR),
    "no pairs": ([0, 20], 1, None, {}, []),
    "outlier": ([0, 1, 1e4], 5, None, {}, ONE_PAIR),
    "huge cell": ([0, 1], 5, [1e4] * 3, {}, ONE_PAIR),
    "no atoms": ([], 5, [3] * 3, {}, []),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("either_search")
def test_known_traps(case, dtype, every_build):
    x, cutoff, diagonal, options, expected = CASES[case]
    positions = torch.tensor([[value, 0, 0] for value in x], dtype=dtype, device=every_build).view(-1, 3)
    cell = diagonal and torch.tensor(diagonal, dtype=dtype, device=every_build).diag()
    batch = torch.tensor(options["batch"], device=every_build) if "batch" in options else None
    result = neighbor_list(positions, cutoff, cell=cell, pbc=options.get("pbc"), batch=batch)
    assert rows(result) == expected and result.num_pairs == len(expected)
    assert [field.dtype for field in result] == [torch.int64, torch.int32, dtype, dtype, torch.int64]


def check_geometry(result, positions, cells, batch):
    i, j = result.edge_index
    vectors = (
        positions[j].double()
        - positions[i].double()
        + torch.einsum("ea,eab->eb", result.shifts.double(), cells[batch[i]].double())
    )
    torch.testing.assert_close(result.vectors.double(), vectors, rtol=0, atol=1e-5)
    torch.testing.assert_close(result.distances.double(), vectors.norm(dim=1), rtol=0, atol=1e-5)


@pytest.mark.usefixtures("either_search")
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 17, 60, 300]), min_size=1, max_size=3),
    cutoff=st.sampled_from([0.5, 1.7, 3.5]),
    spread=st.sampled_from([1, 4]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_random_batches_of_cells_agree_with_ase(device, sizes, cutoff, spread, dtype, seed):
    count = len(sizes)
    sides = (
        (torch.tensor(sizes)[:, None] + 1) ** (1 / 3)
        * (1.2 + rand(count, 3, seed=seed))
        * (rand(count, 3, seed=seed + 1) - 0.3).sign()
    )
    cells = ((torch.eye(3) + 0.8 * (rand(count, 3, 3, seed=seed + 2) - 0.5)) * sides[..., None]).to(device, dtype)
    pbc = rand(count, 3, seed=seed + 3) < 0.7
    batch = torch.arange(count).repeat_interleave(torch.tensor(sizes))[rand(sum(sizes), seed=seed).argsort()].to(device)
    fractions = rand(len(batch), 3, seed=seed + 4, dtype=dtype, device=device)
    positions = torch.einsum("na,nab->nb", spread * (fractions - 0.3), cells[batch])

    options = {"cell": cells, "pbc": pbc, "batch": batch}
    result = neighbor_list(positions, cutoff, **options)
    i, j = result.edge_index
    assert torch.equal(batch[i], batch[j]) and (i.diff() >= 0).all() and (result.distances < cutoff).all()
    check_geometry(result, positions, cells, batch)
    for system in batch.unique().tolist():
        local, here = (batch == system).cumsum(0) - 1, batch[i] == system
        check_periodic_neighbors(
            local[result.edge_index[:, here]],
            result.shifts[here],
            positions[batch == system],
            cutoff,
            cells[system],
            pbc[system],
        )
    assert both_ways(*rows(neighbor_list(positions, cutoff, half=True, **options))) == rows(result)
    layer = NeighborList(cutoff, skin=0.3)
    assert rows(layer(positions, **options)) == rows(layer(positions, **options)) == rows(result)


@given(size=st.sampled_from([1, 22, 160, 161, 257, 5000]), cutoff=st.floats(0.3, 4), periodic=st.booleans())
def test_agrees_with_scipy(device, size, cutoff, periodic):
    positions, box = (
        14 * rand(size, 3, seed=size, device=device) - 3,
        torch.tensor([13.0, 14, 15], device=device) if periodic else None,
    )
    cell = box.diag() if periodic else None
    check_neighbors(neighbor_list(positions, cutoff, cell=cell).edge_index, positions, cutoff, box=box)
    half = neighbor_list(positions, cutoff, cell=cell, half=True).edge_index
    assert (half[0] < half[1]).all()
    check_neighbors(torch.cat([half, half.flip(0)], 1), positions, cutoff, box=box)


def test_a_skewed_basis_of_a_cubic_lattice_gives_the_cubes_pairs(every_build):
    cube, steps = (
        4 * torch.eye(3, device=every_build),
        torch.tensor([[1.0, 0, 0], [900, 1, 0], [-700, 800, 1]], device=every_build),
    )
    positions = 4 * rand(9, 3, device=every_build)
    result = neighbor_list(positions, 5, cell=steps @ cube)
    check_periodic_neighbors(result.edge_index, (result.shifts.double() @ steps.double()).long(), positions, 5, cube)


def test_a_cell_so_skewed_that_its_shifts_would_overflow_is_refused():
    cell = torch.tensor([[1.0, 0, 0], [2**33, 1, 0], [0, 0, 1]], dtype=torch.float64)
    with pytest.raises(ValueError, match="singular"):
        neighbor_list(torch.zeros(1, 3, dtype=torch.float64), 1.2, cell=cell)


def test_tens_of_thousands_of_images(device):
    shifts = torch.cartesian_prod(*[torch.arange(-21, 22)] * 3)
    expected = [[0, 0, *shift] for shift in shifts[shifts.square().sum(1) < 20.5**2].tolist() if any(shift)]
    assert rows(neighbor_list(torch.zeros(1, 3, device=device), 20.5, cell=torch.eye(3, device=device))) == expected


def test_distances_stay_exact_across_a_huge_cell(device):
    positions, cell = 6 * rand(200, 3, device=device) - 3, 12345.678 * torch.eye(3, device=device)
    positions[::2] += cell[0]
    result = neighbor_list(positions, 2, cell=cell)
    check_geometry(result, positions, cell[None], torch.zeros(200, dtype=torch.int64, device=device))
    check_neighbors(result.edge_index, positions, 2, box=cell.diag())


PUBLISHED = {
    "molecules/alanine_dipeptide.pdb": 358,
    "molecules/chignolin.pdb": 5660,
    "molecules/dhfr.pdb": 104_436,
    "molecules/factorIX.pdb": 235_650,
    "molecules/stmv.pdb": 1_022_612,
    "periodic/5dfr_solv-cube_equil.pdb": 1_194_232,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_pair_counts(name, device):
    structure = read_structure(real_data(name), torch.float64).to(device)
    assert neighbor_list(structure.positions, 5, cell=structure.cell).num_pairs == PUBLISHED[name]


def test_solvated_dhfr_agrees_with_scipy_and_ase(cuda):
    _, positions, cell, _ = read_structure(real_data("periodic/5dfr_solv-cube_equil.pdb")).to(cuda)
    result = neighbor_list(positions, 5, cell=cell)
    check_neighbors(result.edge_index, positions, 5, box=cell.diag())
    check_periodic_neighbors(result.edge_index, result.shifts, positions, 5, cell)


def small_crystals(device):
    cells = (2 * torch.eye(3) + 0.5 * rand(2, 3, 3)).to(device, torch.float64)
    return (
        3 * rand(5, 3, seed=1, dtype=torch.float64, device=device),
        cells,
        torch.tensor([1, 0, 1, 0, 1], device=device),
    )


@pytest.mark.parametrize("options", [{}, {"max_pairs": 90}, {"skin": 0.4, "half": True}])
@pytest.mark.parametrize("shared_cell", [False, True])
@pytest.mark.usefixtures("either_search")
def test_first_and_second_derivatives(device, options, shared_cell):
    positions, cells, batch = small_crystals(device)
    inputs = positions.requires_grad_(), (cells[0] if shared_cell else cells).clone().requires_grad_()

    def geometry(positions, cell):
        return NeighborList(1.9, **options)(positions, cell, batch=batch)[2:4]

    assert torch.autograd.gradcheck(geometry, inputs, nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(geometry, inputs, nondet_tol=1e-10, fast_mode=True)


def test_derivatives_are_finite_at_zero_distance(device):
    positions = torch.ones(2, 3, device=device, requires_grad=True)
    (force,) = torch.autograd.grad(neighbor_list(positions, 1).distances.exp().sum(), positions, create_graph=True)
    assert force.isfinite().all() and torch.autograd.grad((force + 1).square().sum(), positions)[0].isfinite().all()


@pytest.mark.parametrize("size, skin", [(0, 0), (40, 0), (400, 0), (400, 0.1)])
def test_fixed_shapes(every_build, size, skin):
    positions = rand(size, 3, device=every_build).requires_grad_()
    exact = neighbor_list(positions, 0.3)
    count = int(exact.num_pairs)

    def second_call(**options):  # the first one searches afresh
        layer = NeighborList(0.3, skin=skin, **options)
        return [layer(positions) for _ in range(2)][1]

    padded = second_call(max_pairs=count + 7)
    assert rows(padded) == rows(exact) and padded.num_pairs == count
    assert (padded.edge_index[:, count:] == -1).all() and (padded.distances[count:] == 0.3).all()
    assert not padded.vectors[count:].any() and not padded.shifts[count:].any()
    if size:
        assert rows(second_call(max_pairs=count)) == rows(exact)
        cut = second_call(max_pairs=count - 1, on_overflow="nan")
        assert cut.num_pairs == count and cut.distances.isnan().all()
        assert torch.autograd.grad(cut.distances.sum(), positions)[0].isnan().all()


@pytest.mark.parametrize("unused", [math.nan, math.inf])
@pytest.mark.usefixtures("full_search")
def test_the_row_of_an_open_axis_is_ignored_with_a_skin_too(device, unused):
    positions, cell, pbc = 3 * rand(40, 3, device=device), 3 * torch.eye(3, device=device), [True, True, False]
    layer, given = NeighborList(1.0, skin=0.5), cell.clone()
    given[2] = unused
    for _ in range(2):
        result = layer(positions, given, pbc)
        check_periodic_neighbors(result.edge_index, result.shifts, positions, 1.0, cell, pbc)
    assert layer.searches == 1


@pytest.mark.usefixtures("full_search")
def test_the_skin_is_reused_only_while_that_is_safe(device):
    layer, cell, batch = (
        NeighborList(1.5, skin=0.4),
        6 * torch.eye(3, device=device),
        torch.arange(300, device=device) % 2,
    )
    positions, velocity = 6 * rand(300, 3, device=device), rand(300, 3, seed=1, device=device) - 0.5

    def check(positions, **options):
        assert rows(layer(positions, **options)) == rows(neighbor_list(positions, 1.5, **options))

    for _ in range(20):
        check(positions.add_(0.05 * velocity), cell=cell)
    assert 3 <= layer.searches <= 5
    check(positions.remainder_(6), cell=cell)
    check(positions, cell=cell.mul_(0.9))
    check(positions, cell=cell, pbc=[True, False, True])
    check(positions, cell=cell, batch=batch)
    check(positions, cell=cell, batch=batch.zero_())
    check(positions[:200])
    check(positions[:200].double())
    assert rows(pickle.loads(pickle.dumps(layer))(positions)) == rows(neighbor_list(positions, 1.5))
    layer(positions)
    positions[7, 0] = math.nan
    with pytest.raises(ValueError, match="row 7"):
        layer(positions)


P, C, B = rand(4, 3), torch.eye(3), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"positions": P[:, :2]}, r"positions.*\(4, 2\)"),
        ({"positions": P.long()}, "positions.*int64"),
        ({"positions": P / 0}, "positions.*inf"),
        ({"positions": P * 1e12, "cell": C}, "positions must lie within"),
        ({"cutoff": 0}, "cutoff.*0"),
        ({"cutoff": math.nan}, "cutoff.*nan"),
        ({"cell": C[0]}, r"cell.*\(3,\)"),
        ({"cell": C.double()}, "cell.*float64"),
        ({"cell": C * math.nan}, "cell must be finite"),
        ({"cell": 0 * C}, "singular.*leave out cell"),
        ({"cell": torch.tensor([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]])}, "singular"),
        ({"cell": torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]])}, "singular"),
        ({"cell": torch.tensor([[1.0, 0, 0], [0, 1, 0], [2**0.5, 3**0.5, 0]])}, "singular"),
        ({"cell": torch.stack([C, 0 * C]), "batch": B}, "singular.*system 1"),
        ({"cell": C, "cutoff": 1e4}, r"8e\+12 images.*limit"),
        ({"cell": C, "cutoff": 100, "positions": rand(2000, 3)}, r"about 1.6\d?e\+13 pairs.*limit"),
        # The estimate may be a little low: each thread's last atom is only counted in part.
        ({"cutoff": 10, "positions": rand(200_000, 3)}, r"about (4|3\.9\d?)e\+10 pairs.*limit"),
        ({"cell": C.expand(2, 3, 3)}, "batch must say"),
        ({"cell": C[None], "batch": B}, "batch names system 1"),
        ({"batch": B[:3]}, r"batch.*\(3,\)"),
        ({"batch": -B}, "batch.*-1"),
        ({"pbc": True}, "pbc.*cell=None"),
        ({"cell": C, "pbc": [True, False]}, r"pbc.*\(2,\)"),
        ({"cell": C, "pbc": "xyz"}, "pbc.*xyz"),
        ({"cell": C.expand(2, 3, 3), "batch": B, "pbc": torch.ones(3, 3).bool()}, r"pbc.*\(3, 3\)"),
        ({"cell": C, "pbc": [10, 10, 10]}, r"pbc must hold only 0 and 1, got \[10\]"),
        ({"cell": C, "pbc": torch.ones(3)}, "pbc.*float32"),
        ({"half": 1}, "half.*int"),
        ({"loop": "yes"}, "loop.*str"),
        ({"max_pairs": 9, "pad_index": -2}, "pad_index.*-2"),
        ({"max_pairs": 9, "pad_index": 0.0}, "pad_index.*float"),
        ({"max_pairs": 9, "on_overflow": "ignore"}, "on_overflow.*'ignore'"),
        ({"max_pairs": -1}, "max_pairs.*-1"),
    ],
)
@pytest.mark.usefixtures("either_search")
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        neighbor_list(**{"positions": P, "cutoff": 1, **change})


@pytest.mark.parametrize("max_pairs", [None, 90])
def test_the_op_passes_opcheck(device, max_pairs):
    positions, cells, batch = small_crystals(device)
    torch.library.opcheck(
        neighbor_list_op,
        (
            positions.requires_grad_(),
            cells.requires_grad_(),
            torch.ones(2, 3, device=device).bool(),
            batch,
            1.9,
            False,
            max_pairs,
        ),
    )


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracers_and_the_profiler_see_the_op(pre_dispatch):
    points, other = rand(50, 3), rand(50, 3, seed=1)
    traced = make_fx(lambda positions: neighbor_list(positions, 0.3).edge_index, pre_dispatch=pre_dispatch)(points)
    check_neighbors(traced(other), other, 0.3)
    with torch.profiler.profile() as profile:
        neighbor_list(points, 0.3)
    assert "gpulab::neighbor_list" in {event.name for event in profile.events()}
    assert neighbor_list(points.to("meta"), 0.3, max_pairs=7).vectors.shape == (7, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, example: make_fx(function)(example)])
@pytest.mark.usefixtures("full_search")
def test_a_trace_does_not_keep_the_skins_candidates(trace):
    points, other, layer = rand(50, 3), rand(50, 3, seed=1), NeighborList(0.3, skin=0.1)
    layer(points)
    check_neighbors(trace(lambda positions: layer(positions).edge_index, points)(other), other, 0.3)


def test_tensors_whose_memory_does_not_hold_their_values():
    points, cell = rand(50, 3), torch.eye(3)
    result = neighbor_list(points, 0.3, cell=torch.complex(cell, -cell).conj().imag)
    check_periodic_neighbors(result.edge_index, result.shifts, points, 0.3, cell)
    pbc = TwoTensor(torch.ones(3, dtype=torch.bool), torch.ones(3, dtype=torch.bool))
    check_neighbors(neighbor_list(points, 0.3, cell=cell, pbc=pbc).edge_index.a, points, 0.3, box=[1, 1, 1])


def test_a_tensor_that_outlived_its_transform():
    points, kept = rand(50, 3), []

    def energy(positions):
        kept.append(positions)
        return positions.sum()

    torch.func.grad(energy)(points)
    check_neighbors(neighbor_list(kept[0], 0.3).edge_index, points, 0.3)


def test_too_many_atoms_are_refused():
    with pytest.raises(ValueError, match="number of atoms must be from 0 to 715,827,797"):
        neighbor_list(torch.zeros(3).expand(715_827_798, 3), 1.0)


def test_a_refusal_gives_a_size_when_no_atom_was_counted():
    with pytest.raises(ValueError, match=r"about [\d.]+e\+(09|1\d) pairs"):
        neighbor_list(5 * rand(100_000, 3), 10.0, cell=5 * torch.eye(3))


def test_compiles_as_one_graph(device):
    positions, cells, batch = small_crystals(device)
    layer, inputs = NeighborList(1.9, skin=0.2, max_pairs=90), (positions.requires_grad_(), cells.requires_grad_())

    def energy(positions, cell):
        return layer(positions, cell, [True, True, False], batch).distances.cos().sum()

    energies = [function(*inputs) for function in (energy, torch.compile(energy, fullgraph=True))]
    torch.testing.assert_close(*energies)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs) for value in energies))


def test_threads_strides_and_autocast_change_nothing(device, restore_threads):
    positions, cell = 30 * rand(3, 9000, device=device).T, (30 * torch.eye(3) + rand(3, 3)).to(device).T
    torch.set_num_threads(1)
    expected = neighbor_list(positions.contiguous(), 3, cell=cell.contiguous())
    torch.set_num_threads(5)
    with torch.autocast(device.type):
        assert_same(neighbor_list(positions, 3, cell=cell), expected)


def test_side_stream(cuda):
    positions = rand(3000, 3, device=cuda)
    check_neighbors(on_side_stream(lambda p: neighbor_list(p, 0.1), positions).edge_index, positions, 0.1)


def test_graph_replay(cuda):
    positions, cell = rand(3000, 3, device=cuda), torch.eye(3, device=cuda)
    result = replayed(
        lambda: neighbor_list(positions, 0.1, cell=cell, max_pairs=60_000), [positions], [rand(3000, 3, seed=1)]
    )
    check_neighbors(result.edge_index[:, : result.num_pairs], positions, 0.1, box=[1, 1, 1])


@pytest.mark.usefixtures("either_search")
def test_far_along_an_open_axis(every_build):
    positions = torch.tensor([[1.0, 1, 0], [2, 1, 0], [1, 1, 1e12], [2, 1, 1e12]], device=every_build)
    slab = {"cell": 10 * torch.eye(3, device=every_build), "pbc": (True, True, False)}
    assert rows(neighbor_list(positions, 3, **slab)) == both_ways((0, 1, 0, 0, 0), (2, 3, 0, 0, 0))
    slab["cell"][:2, 2] = 3
    with pytest.raises(ValueError, match="positions must lie within"):
        neighbor_list(positions, 3, **slab)


@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
@pytest.mark.usefixtures("either_search")
def test_the_unit_of_length_does_not_matter(device, scale):
    positions, cells, _ = small_crystals(device)
    result = neighbor_list(scale * positions, scale * 3, cell=scale * cells[0])
    check_periodic_neighbors(result.edge_index, result.shifts, positions, 3, cells[0])
