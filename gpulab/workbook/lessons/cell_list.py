"""The cell list that lesson 3 builds, for lesson 4 to import. A test holds the two to the same code."""

import torch
import warp as wp

from gpulab.lockstep import run_kernel

wp.set_module_options({"enable_backward": False})


@wp.func
def cell_of(point: wp.vec3, radius: float) -> wp.vec3i:
    place = point / (1.01 * radius)  # cells are a little wider than the radius, to cover rounding
    return wp.vec3i(int(wp.floor(place[0])), int(wp.floor(place[1])), int(wp.floor(place[2])))


@wp.func
def key_of(x: int, y: int, z: int) -> wp.int64:
    base = wp.int64(65536)
    return (wp.int64(x) * base + wp.int64(y)) * base + wp.int64(z)


@wp.kernel
def key_points(points: wp.array[wp.vec3], radius: float, keys: wp.array[wp.int64]) -> None:
    p = wp.tid()
    cell = cell_of(points[p], radius)
    keys[p] = key_of(cell[0], cell[1], cell[2])


def sort_by_cell(points: torch.Tensor, radius: float) -> tuple[torch.Tensor, torch.Tensor]:
    keys = torch.full((len(points) + 1,), 2**62, device=points.device)  # one extra, huge key ends every scan
    run_kernel(key_points, len(points), points, radius, keys)
    keys, order = keys.sort(stable=True)
    return keys, order[:-1]
