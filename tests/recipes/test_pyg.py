"""PyG's own search is in pyg-lib, which has no wheel for our torch, so brute force stands in for it."""

import pytest
import torch
import torch_geometric
from ase.build import molecule
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SchNet
from torch_geometric.nn.models import schnet
from torch_geometric.transforms import RadiusGraph

from tests.helpers import rand
from tests.recipes.page import SHORT, error, recipe

FLOWS = ["source_to_target", "target_to_source"]


@pytest.fixture(scope="module", autouse=True, params=[{}, SHORT], ids=["package", "short file"])
def using_gpulab(request):
    theirs = torch_geometric.nn.radius_graph
    recipe("PyG", request.param).use_gpulab()
    yield
    torch_geometric.nn.radius_graph = schnet.radius_graph = theirs


def brute_force(x, r, batch, loop, cap):
    """Each center's lowest neighbors, as rows of the source and the target."""
    inside = ((x[:, None].double() - x.double()).square().sum(-1) < r**2) & (batch[:, None] == batch)
    inside.fill_diagonal_(loop)
    return (inside & (inside.cumsum(1) <= cap)).nonzero().T.flip(0)


def clouds_on_a_grid(sizes, dim, dtype=torch.float32, seed=0):
    """Whole coordinates give exact distances, equal points, and many points on a ball's boundary."""
    points = (5 * rand(sum(sizes), dim, seed=seed)).floor().to(dtype)
    return Batch.from_data_list([Data(pos=cloud) for cloud in points.split(sizes)])


@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    dim=st.sampled_from([2, 3]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 100),
    r=st.integers(1, 4),
    loop=st.booleans(),
    cap=st.sampled_from([1, 5, 32, 10**9]),
    flow=st.sampled_from(FLOWS),
)
def test_the_transform_on_batches(sizes, dim, dtype, seed, r, loop, cap, flow):
    clouds = clouds_on_a_grid(sizes, dim, dtype, seed)
    expected = brute_force(clouds.pos, r, clouds.batch, loop, cap)
    edges = RadiusGraph(r, loop, cap, flow)(clouds).edge_index
    assert edges.dtype == torch.int64
    assert torch.equal(edges, expected if flow == "source_to_target" else expected.flip(0))


def test_the_transform_with_its_defaults(device):
    points = clouds_on_a_grid([200], 3).pos
    edges = RadiusGraph(2)(Data(pos=points.to(device))).edge_index
    expected = brute_force(points, 2, torch.zeros(200), False, 32)
    assert expected.shape[1] < brute_force(points, 2, torch.zeros(200), False, 200).shape[1]
    assert edges.device.type == device.type and torch.equal(edges.cpu(), expected)


@pytest.mark.parametrize("loop", [False, True])
def test_the_recipe_for_torch_cluster_can_take_its_place(monkeypatch, loop):
    monkeypatch.setattr(torch_geometric.nn, "radius_graph", recipe("torch_cluster").radius_graph)
    clouds = clouds_on_a_grid([60, 30], 3)
    assert torch.equal(RadiusGraph(2, loop, 5)(clouds).edge_index, brute_force(clouds.pos, 2, clouds.batch, loop, 5))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("cap", [4, 32])  # a cap that bites makes the graph directed, so the flow matters
def test_schnet(device, cap, dtype, tolerance):
    def interaction_graph(pos, batch):
        source, target = edges = brute_force(pos, 3.0, batch, False, cap)
        return edges, (pos[source] - pos[target]).norm(dim=1)

    def energies_forces_and_a_training_step(device, **search):
        torch.manual_seed(0)
        model = SchNet(16, 16, 2, 8, cutoff=3.0, **search).to(device, dtype)
        pos = molecules.pos.to(device, dtype, copy=True).requires_grad_()
        energies = model(molecules.z.to(device), pos, molecules.batch.to(device))
        (slope,) = torch.autograd.grad(energies.sum(), pos, create_graph=True)
        (step,) = torch.autograd.grad(slope.square().sum(), model.embedding.weight)
        return energies.cpu(), slope.cpu(), step.cpu()

    systems = [molecule(name) for name in ("C6H6", "H", "CH3CH2OH")]
    molecules = Batch.from_data_list([Data(z=torch.tensor(s.numbers), pos=torch.tensor(s.positions)) for s in systems])
    ours = energies_forces_and_a_training_step(device, max_num_neighbors=cap)
    theirs = energies_forces_and_a_training_step("cpu", interaction_graph=interaction_graph)
    assert max(map(error, ours, theirs)) < tolerance


@pytest.mark.parametrize(
    "points, flow, message",
    [(rand(5, 3), "both", "flow"), (rand(5, 8), FLOWS[0], "shape"), (rand(5, 3) * torch.nan, FLOWS[0], "finite")],
)
def test_refusals(points, flow, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RadiusGraph(1.0, flow=flow)(Data(pos=points))
