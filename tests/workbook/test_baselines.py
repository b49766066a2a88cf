import pytest
from scipy.spatial.distance import cdist

from gpulab.workbook import check_close
from gpulab.workbook.lessons.baselines import all_distances, distances_by_product
from tests.helpers import rand


@pytest.mark.parametrize("distances", [all_distances, distances_by_product])
def test_distances_keep_their_digits_far_from_the_origin(device, distances):
    a, b = (100 + rand(size, 3, seed=size) for size in (40, 70))
    check_close(distances(a.to(device), b.to(device)), cdist(a.double(), b.double()), 2e-7)
