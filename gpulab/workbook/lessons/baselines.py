"""The obvious torch code that the lessons start from, at its best on each device."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from gpulab.workbook.measure.timing import Contenders, compare


@torch.no_grad()
def all_distances(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`torch.cdist` in the points' own precision, without the cancellation of its default mode. It has no gradient."""
    if not a.is_cuda:
        return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    # On a GPU that mode starts a block of 256 threads for each pair, which anything would beat.
    distances = a[:, 0, None] - b[:, 0]
    for axis in range(1, a.shape[1]):
        distances.hypot_(a[:, axis, None] - b[:, axis])
    return distances


def with_best_workers(search: Callable[..., object], points: torch.Tensor, *others: object) -> Callable[..., object]:
    """A search by scipy, with the number of threads that is fastest on these inputs. -1 asks for every core."""
    searches = {str(workers): partial(search, workers=workers) for workers in (1, torch.get_num_threads(), -1)}
    timings = compare(given(searches, points, *others), points.device, repeats=3)
    return searches[min(searches, key=lambda name: timings[name].median)]


def given(searches: Mapping[str, Callable[..., object] | str], *inputs: object) -> Contenders:
    """Each search with its inputs, ready to time. A string says why a search cannot run here, and stays as it is."""
    return {name: search if isinstance(search, str) else partial(search, *inputs) for name, search in searches.items()}
