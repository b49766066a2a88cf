import copy

import pytest
import torch

from tests.helpers import rand
from tests.recipes.page import error, recipe, with_each_file

pytestmark = pytest.mark.usefixtures("peers")

CUTOFF = 4.0
BOX = torch.tensor([[9.0, 0, 0], [1.5, 8.5, 0], [-1, 2, 9.5]], dtype=torch.float64)
MODELS = {
    "GN": {"model": "graph-network"},
    "GN with a mean": {"model": "graph-network", "aggr": "mean"},
    "ET": {"model": "equivariant-transformer"},
    "TensorNet": {"model": "tensornet"},
    "static TensorNet": {"model": "tensornet", "static_shapes": True},
}
SETTINGS = {
    "activation": "silu",
    "aggr": "add",
    "atom_filter": -1,
    "attn_activation": "silu",
    "cutoff_lower": 0.0,
    "cutoff_upper": CUTOFF,
    "derivative": True,
    "distance_influence": "both",
    "embedding_dimension": 8,
    "equivariance_invariance_group": "O(3)",
    "max_num_neighbors": 64,
    "max_z": 10,
    "neighbor_embedding": True,
    "num_heads": 2,
    "num_layers": 2,
    "num_rbf": 8,
    "output_model": "Scalar",
    "precision": 64,
    "prior_model": None,
    "rbf_type": "expnorm",
    "reduce_op": "add",
    "trainable_rbf": False,
}


def their_model(name, **settings):
    from torchmdnet.models.model import create_model

    model = create_model(SETTINGS | MODELS[name] | settings)
    for weight in model.parameters():  # a new model's biases are zero, which would hide wrong edges
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def adapted(model, padded=False, changes=None):
    return recipe("TorchMD-Net", changes).use_gpulab(copy.deepcopy(model), padded)


def atoms(count=60, box=BOX):
    """Two systems of unequal size."""
    numbers = torch.arange(count)
    return 1 + numbers % 8, rand(count, 3, dtype=torch.float64) @ box, (numbers >= 2 * count // 3).long()


def errors(ours, theirs, *inputs, **options):
    """Of the energies and of the forces."""
    return [error(a, b) for a, b in zip(ours(*inputs, **options), theirs(*inputs, **options), strict=True)]


@pytest.fixture
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@with_each_file
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cutoff_lower", [0.0, 1.5])
@pytest.mark.parametrize("name", MODELS)
def test_energies_and_forces(name, cutoff_lower, padded, file):
    theirs = their_model(name, cutoff_lower=cutoff_lower)
    ours = adapted(theirs, padded, file)
    z, positions, batch = atoms()
    assert max(errors(ours, theirs, z, positions)) < 1e-10
    for box in (None, BOX, torch.stack([BOX, 1.1 * BOX])):
        assert max(errors(ours, theirs, z, positions, batch, box=box)) < 1e-10


@with_each_file
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["GN", "ET", "TensorNet", "static TensorNet"])
def test_training_on_forces_with_the_box_of_the_model(name, padded, file, fresh_memory_is_nan):
    theirs = their_model(name, box_vecs=BOX.tolist(), static_shapes=False)
    ours = adapted(their_model(name, box_vecs=BOX.tolist()), padded, file)
    ours.load_state_dict(theirs.state_dict())

    def gradient(model):
        energies, forces = model(*atoms())
        (energies.sum() + forces.square().sum()).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    assert error(gradient(ours), gradient(theirs)) < 1e-10


@pytest.mark.parametrize("name", ["GN", "ET", "TensorNet", "static TensorNet"])
def test_a_padded_list_has_a_fixed_shape(name):
    model, shapes = adapted(their_model(name), padded=True), []
    model.representation_model.distance.register_forward_hook(lambda _, inputs, edges: shapes.append(edges[0].shape))
    model(*atoms())
    assert shapes == [(2, 64 * 60 + 1)]


@with_each_file
def test_a_padded_list_may_be_exactly_full(file):
    theirs = their_model("ET", max_num_neighbors=4)
    assert max(errors(adapted(theirs, True, file), theirs, *atoms(4, BOX / 9)[:2])) < 1e-10


@with_each_file
def test_a_half_list_has_their_direction(file):
    from torchmdnet.models.utils import OptimizedDistance

    def rows(layer):
        edge_index, _, vectors = layer(cutoff_upper=CUTOFF, include_transpose=False, return_vecs=True)(
            *atoms()[1:], BOX
        )
        return torch.tensor(sorted(torch.cat([edge_index.T, vectors], 1).tolist()))

    torch.testing.assert_close(rows(recipe("TorchMD-Net", file).Distance), rows(OptimizedDistance))


@pytest.mark.parametrize("name", ["ET", "TensorNet"])
def test_self_loops_are_needed(name):
    theirs = their_model(name)
    assert min(errors(adapted(theirs, changes={"loop=self.loop": "loop=False"}), theirs, *atoms())) > 1e-3


@pytest.mark.parametrize("name", ["GN with a mean", "ET"])
def test_padding_on_a_real_atom_would_be_wrong(name):
    theirs = their_model(name)
    ours = adapted(theirs, changes={"pad_index = len(pos)": "pad_index = 0", "pos[:-1], batch[:-1]": "pos, batch"})
    ours.representation_model.distance.resize_to_fit = False
    assert max(errors(ours, theirs, *atoms())) > 1e-3


@pytest.mark.parametrize("name", ["GN", "ET", "TensorNet", "static TensorNet"])
@with_each_file
def test_an_overflow_raises(name, file):
    with pytest.raises((ValueError, RuntimeError), match="pairs do not fit"):
        adapted(their_model(name, max_num_neighbors=2), True, file)(*atoms())


def error_against_a_supercell(model, theirs, width):
    """27 copies of a cell are wide enough for their own search, and must have the same forces as one."""
    box = width * BOX / 9  # in a cube, the errors of an atom's own images would cancel
    z, positions, _ = atoms(3, box)
    corners = torch.cartesian_prod(*[torch.arange(3.0, dtype=torch.float64)] * 3) @ box
    energy, forces = theirs(z.repeat(27), (corners[:, None] + positions).flatten(0, 1), box=3 * box)
    small_energy, small_forces = model(z, positions, box=box)
    return max(error(small_energy, energy / 27), error(small_forces, forces[:3]))


@pytest.mark.parametrize("name", ["GN", "ET", "TensorNet"])
def test_a_box_narrower_than_two_cutoffs_is_right_only_with_our_search(name):
    theirs = their_model(name)
    assert error_against_a_supercell(adapted(theirs), theirs, 1.1 * CUTOFF) < 1e-10
    assert error_against_a_supercell(theirs, theirs, 1.1 * CUTOFF) > 1e-3


@pytest.mark.parametrize("name", ["GN", "ET", "TensorNet"])
def test_a_box_narrower_than_the_cutoff_is_refused_as_it_would_be_wrong(name):
    theirs = their_model(name)
    with pytest.raises(RuntimeError, match="its own image"):
        error_against_a_supercell(adapted(theirs), theirs, 0.7 * CUTOFF)
    unchecked = adapted(theirs, changes={"~is_own_image.any()": "torch.tensor(True)"})
    assert error_against_a_supercell(unchecked, theirs, 0.7 * CUTOFF) > 1e-3
