"""A result that the process cannot hold is refused, whichever limit is the lowest."""

import sys

import pytest

from gpulab import BallQuery, ball_pairs, ball_query, neighbor_list
from gpulab.layers.search import memory
from tests.helpers import rand, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

MB = 10**6
CONTAINERS = {  # what /proc/self/cgroup says, and the files under /sys/fs/cgroup
    "version 2": ("0::/", {"memory.max": 100 * MB}),
    "a step of a batch job": (
        "0::/slurm/job/step",
        {"slurm/memory.max": 900 * MB, "slurm/job/memory.max": 100 * MB, "slurm/job/step/memory.max": "max"},
    ),
    "version 1": ("5:cpu:/\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": 100 * MB}),
}


@pytest.fixture(params=CONTAINERS)
def container_of_100_mb(request, tmp_path, monkeypatch):
    groups, limits = CONTAINERS[request.param]
    for name, text in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "ALL_GROUPS", tmp_path)
    memory.device_memory.cache_clear()
    yield
    memory.device_memory.cache_clear()


def test_a_containers_limit(container_of_100_mb):
    points = rand(2000, 3)
    assert ball_query(points, points, 2, 2000).counts.sum() == 2000**2  # 32 MB
    for search in (
        lambda: ball_query(points, points, 2, 4000),
        lambda: BallQuery(2, 2000)(points, points),
        lambda: ball_pairs(points, points, 2),
        lambda: neighbor_list(points, 2),
        lambda: neighbor_list(points, 0.1, max_pairs=2 * MB),
    ):
        with pytest.raises(ValueError, match="over the limit of 0.05 GB: half of the machine's or container's memory"):
            search()


UNDER_ULIMIT = """
import resource, psutil, pytest, torch
from gpulab import ball_pairs, ball_query, neighbor_list

def searches(points):
    yield lambda: ball_query(points, points, 2, len(points))
    yield lambda: ball_pairs(points, points, 2)
    yield lambda: neighbor_list(points, 2)

for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
    for search in searches(torch.rand(1000, 3)):
        search()
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + 400_000_000, before[1]))
    for search in searches(torch.rand(9000, 3)):
        with pytest.raises(ValueError, match="what ulimit leaves"):
            search()
    assert neighbor_list(torch.rand(2000, 3), 2).num_pairs == 2000 * 1999  # 176 MB
    resource.setrlimit(kind, before)
"""


def test_ulimit():
    run_python(UNDER_ULIMIT)
