import torch
from scipy.spatial.distance import cdist

from gpulab.workbook import check_close, peak_memory
from gpulab.workbook.lessons.baselines import all_distances
from tests.helpers import rand


def test_distances_keep_their_digits_far_from_the_origin(device):
    a, b = (100 + rand(size, 3, seed=size) for size in (40, 70))
    check_close(all_distances(a.to(device), b.to(device)), cdist(a.double(), b.double()), 5e-7)


def test_a_gpu_needs_two_tables_of_float32(cuda):
    points = rand(4000, 3, device=cuda).requires_grad_()
    assert all_distances(points, points).dtype == torch.float32
    assert peak_memory(lambda: all_distances(points, points), cuda) < 2.2 * 4 * 4000**2
