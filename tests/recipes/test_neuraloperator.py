import copy

import pytest
import torch

from tests.helpers import rand
from tests.recipes.page import error, recipe

pytestmark = pytest.mark.usefixtures("peers")


def clouds(dim):
    """The first and the last query find nothing, and the second lies on a point."""
    data, queries = rand(200, dim, dtype=torch.float64), rand(50, dim, seed=1, dtype=torch.float64)
    queries[0], queries[1], queries[-1] = 5, data[7], -5
    return data, queries


@pytest.mark.parametrize("dim", [2, 3])
def test_the_rows_of_their_search(dim):
    from neuralop.layers.neighbor_search import NeighborSearch

    theirs = NeighborSearch(use_open3d=False, return_norm=True)(*clouds(dim), 0.2)
    ours = recipe("neuraloperator").NeighborSearch(return_norm=True)(*clouds(dim), 0.2)
    query = torch.repeat_interleave(ours["neighbors_row_splits"].diff())
    order = (200 * query + ours["neighbors_index"]).argsort()  # theirs ascend within each row
    for name in ("neighbors_index", "weights"):
        ours[name] = ours[name][order]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("weighting", [None, torch.exp])
def test_a_graph_neural_operator(weighting):
    from neuralop.layers.gno_block import GNOBlock

    options = {"pos_embedding_type": None, "use_open3d_neighbor_search": False, "use_torch_scatter_reduce": False}
    theirs = GNOBlock(4, 4, 3, 0.2, weighting_fn=weighting, channel_mlp_layers=[8], **options).double()
    ours = copy.deepcopy(theirs)
    ours.neighbor_search = recipe("neuraloperator").NeighborSearch(ours.neighbor_search.return_norm)
    inputs = *clouds(3), rand(2, 200, 4, dtype=torch.float64)
    assert error(ours(*inputs), theirs(*inputs)) < 1e-6
