import copy

import pytest
import torch

from tests.helpers import rand
from tests.recipes.page import error, recipe

pytestmark = pytest.mark.usefixtures("peers")


def both_layers(radius, cap):
    from physicsnemo.nn import BQWarp

    return recipe("PhysicsNeMo").use_gpulab(BQWarp(radius, cap)), BQWarp(radius, cap)


def in_index_order(indices, neighbors):
    """Unused slots stay last. They share the index 0 with a real point, so the coordinates tell them apart."""
    order = indices.where(neighbors.any(-1), 2**30).argsort(-1)
    return indices.gather(-1, order), neighbors.take_along_dim(order[..., None], -2)


@pytest.mark.parametrize("reverse_mapping", [True, False])
@pytest.mark.parametrize("grid_shape", [(1, 120), (1, 10, 12), (1, 4, 5, 6), (2, 4, 5, 6)])
def test_the_same_neighbors_and_gradients(grid_shape, reverse_mapping):
    results = []
    for layer in both_layers(0.25, 40):
        x, grid = rand(grid_shape[0], 200, 3).requires_grad_(), rand(*grid_shape, 3, seed=1).requires_grad_()
        indices, neighbors = layer(x, grid, reverse_mapping)
        assert neighbors[:, :, 0].any() and not neighbors[:, :, -1].any()  # no ball is full
        (slope,) = torch.autograd.grad(neighbors.square().sum(), x if reverse_mapping else grid)
        results.append((*in_index_order(indices, neighbors), slope))
    torch.testing.assert_close(*results)


def test_a_full_ball_keeps_the_nearest():
    x, grid = rand(1, 200, 3), rand(1, 30, 3, seed=1)
    ours, theirs = (layer(x, grid)[0].long() for layer in both_layers(0.6, 4))
    assert torch.equal(ours, torch.cdist(grid.double(), x.double()).argsort(-1)[..., :4])
    assert not torch.equal(ours.sort().values, theirs.sort().values)


def test_a_layer_without_a_cap_is_refused():
    with pytest.raises(ValueError, match="neighbors_in_radius"):
        both_layers(0.25, None)[0](rand(1, 5, 3), rand(1, 5, 3))


def small_domino():
    """Its balls are too small to be full."""
    from physicsnemo.models.domino import DoMINO
    from physicsnemo.models.domino.config import DEFAULT_MODEL_PARAMS

    settings = copy.deepcopy(DEFAULT_MODEL_PARAMS)
    settings.update(model_type="volume", interp_res=[8, 8, 8])
    settings.geometry_rep.geo_processor.processor_type = "conv"
    for part in (settings.geometry_rep.geo_conv, settings.geometry_local):
        part.update(volume_radii=[0.2], volume_neighbors_in_radius=[64])
        part.update(surface_radii=[0.2], surface_neighbors_in_radius=[64])
    for part in (settings.geometry_local, settings.nn_basis_functions, settings.aggregation_model):
        part.base_layer = 16
    settings.position_encoder.base_neurons = 16
    model = DoMINO(3, output_features_vol=2, model_parameters=settings)
    for weight in model.parameters():
        if weight.ndim > 1:  # with its own small weights, a new model all but ignores its input
            torch.nn.init.kaiming_normal_(weight)
    return model.eval()


def prediction(model):
    shapes = {
        "geometry_coordinates": (200, 3),
        "grid": (8, 8, 8, 3),
        "surf_grid": (8, 8, 8, 3),
        "sdf_grid": (8, 8, 8),
        "sdf_surf_grid": (8, 8, 8),
        "sdf_nodes": (10, 1),
        "pos_volume_closest": (10, 3),
        "pos_volume_center_of_mass": (10, 3),
        "volume_mesh_centers": (10, 3),
        "global_params_values": (2, 1),
        "global_params_reference": (2, 1),
    }
    torch.manual_seed(0)  # it samples points around each of the mesh's
    return model({name: rand(1, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())})[0]


def test_domino_differs_by_the_order_of_the_slots_alone():
    from physicsnemo.nn import BQWarp

    theirs = small_domino()
    ours = recipe("PhysicsNeMo").use_gpulab(copy.deepcopy(theirs))
    assert error(prediction(ours), prediction(theirs)) > 1e-2
    for module in [*ours.modules(), *theirs.modules()]:
        if isinstance(module, BQWarp):
            module.register_forward_hook(lambda _, inputs, found: in_index_order(*found))
    assert torch.equal(prediction(ours), prediction(theirs))
