import time

import pytest
import torch
from scipy.spatial.distance import cdist

from gpulab.workbook import check_close, compare, peak_memory
from gpulab.workbook.lessons.baselines import all_distances, given, with_best_workers
from tests.helpers import rand


def test_distances_keep_their_digits_far_from_the_origin(device):
    a, b = (100 + rand(size, 3, seed=size) for size in (40, 70))
    check_close(all_distances(a.to(device), b.to(device)), cdist(a.double(), b.double()), 5e-7)


def test_a_search_that_cannot_run_keeps_its_reason():
    calls = []
    timings = compare(given({"plain": calls.append, "compiled": "no compiler"}, "points"), repeats=1, warmup=0)
    assert calls == ["points"] and timings["compiled"].reason == "no compiler"


def test_a_gpu_needs_two_tables_of_float32(cuda):
    points = rand(4000, 3, device=cuda).requires_grad_()
    assert all_distances(points, points).dtype == torch.float32
    assert peak_memory(lambda: all_distances(points, points), cuda) < 2.2 * 4 * 4000**2


@pytest.mark.parametrize("best", [1, -1])
def test_scipy_gets_the_workers_with_which_it_is_fastest(best):
    def search(points, workers):
        time.sleep(0 if workers == best else 0.03)
        return workers

    points = torch.zeros(1, 3)
    assert with_best_workers(search, points)(points) == best
