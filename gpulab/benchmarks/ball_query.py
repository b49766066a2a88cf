"""The ball query beside two KD-trees and PhysicsNeMo's radius search. Times include the build, unless it is kept."""

import importlib
import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
from scipy.spatial import KDTree

from gpulab import PointIndex, ball_pairs, ball_query
from gpulab.benchmarks.clouds import AWKWARD, awkward_cloud, random_points
from gpulab.benchmarks.peers import if_available, import_physicsnemo
from gpulab.benchmarks.runner import Workload
from gpulab.short import ball_query as short
from gpulab.workbook.data.files import data_folder
from gpulab.workbook.data.geometry import ahmed_body, grid_around
from gpulab.workbook.data.meshes import read_points
from gpulab.workbook.measure.timing import Contenders

CAR = "surfaces/drivaer_fastback_body.obj.gz"
TUNED = {"leafsize": 32, "balanced_tree": False, "compact_nodes": False}  # a much cheaper build
Problem = tuple[torch.Tensor, torch.Tensor, float, int]  # points, queries, radius, max_points


def uniform(size: int) -> Problem:
    return random_points(size), random_points(size, seed=1), (32 / size / (4 / 3 * math.pi)) ** (1 / 3), 64


def body_name() -> str:
    return "car" if (data_folder() / CAR).exists() else "ahmed"


@cache
def car_points() -> torch.Tensor:
    """DrivAer's vertices if the data folder has them, else the Ahmed body at that car's size."""
    return read_points(data_folder() / CAR) if (data_folder() / CAR).exists() else 4.4 * ahmed_body(125_446)


def car(every: int, radius: float, cap: int) -> Problem:
    return car_points(), grid_around(car_points(), (128, 64, 64), 0.25)[::every].contiguous(), radius, cap


def uneven(kind: str) -> Problem:
    points, other = random_points(100_000), random_points(100_000, seed=1)
    if kind == "graded":  # the spacing varies a thousandfold
        points = torch.nn.functional.normalize(points - 0.5) * 1000 ** -other[:, :1]
    elif kind == "clusters":
        points = 100 * other[:50].repeat(2000, 1) + 0.05 * points
    elif kind == "outliers":
        points[::100] *= 1e6
    elif kind == "duplicates":
        points = points[:500].repeat(200, 1)
    elif kind == "small clouds":
        points = points.view(4000, 25, 3)
    return points, points, 0.5 if kind == "small clouds" else 0.05, 16


def awkward(kind: str, size: int) -> Problem:
    if kind == "equal points":
        return torch.ones(25_000, 3), torch.ones(size, 3), 1.0, 4096
    if kind == "float64 at 1e22":  # the squares are beyond float32's range
        points, queries, radius, _ = uniform(size)
        return 1e22 * points.double(), 1e22 * queries.double(), 1e22 * radius, 16
    points = awkward_cloud(kind, size)
    return points, points, 1.0, 16


def pointnet_level(clouds: int, size: int, centers: int, radius: float, cap: int) -> Problem:
    """Samples of the car in the unit sphere, as PointNet++ normalizes a shape. The queries are among the points."""
    shape = car_points() - car_points().mean(0)
    shape /= shape.norm(dim=1).max()
    generator = torch.Generator().manual_seed(0)
    points = torch.stack([shape[torch.randperm(len(shape), generator=generator)[:size]] for _ in range(clouds)])
    return points, points[:, :centers].contiguous(), radius, cap


def first_by_sorting(points: torch.Tensor, queries: torch.Tensor, radius: float, cap: int) -> torch.Tensor:
    """The method of PointNet++'s ports to plain torch: measure all pairs, and sort each ball's indices."""
    size = points.shape[1]
    inside = torch.cdist(queries, points) <= radius
    return torch.where(inside, torch.arange(size, device=points.device), size).sort().values[..., :cap]


def as_one_cloud(cloud: torch.Tensor) -> np.ndarray:
    """The KD-trees have no batches: moving the clouds apart and searching once is far faster than a loop."""
    apart = 10 * torch.arange(len(cloud))[:, None, None] if cloud.ndim == 3 else 0
    return (cloud + apart).reshape(-1, 3).numpy()


def with_scipy(problem: Problem, **options: object) -> Callable[[], object]:
    points, queries, radius, cap = problem
    data, probes = as_one_cloud(points.double()), as_one_cloud(queries.double())
    return lambda: KDTree(data, **options).query(probes, cap, distance_upper_bound=radius, workers=-1)


@if_available
def with_pykdtree(points: torch.Tensor, queries: torch.Tensor, radius: float, cap: int) -> Callable[[], object]:
    tree = importlib.import_module("pykdtree.kdtree").KDTree
    data, probes = as_one_cloud(points), as_one_cloud(queries)
    return lambda: tree(data, leafsize=32).query(probes, cap, distance_upper_bound=radius, sqr_dists=True)


@if_available
def with_physicsnemo(points: torch.Tensor, queries: torch.Tensor, radius: float, cap: int) -> Callable[[], object]:
    return partial(import_physicsnemo("physicsnemo.nn.functional").radius_search, points, queries, radius, cap)


def workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    def on_device(problem: Problem) -> Problem:
        return problem[0].to(device), problem[1].to(device), *problem[2:]

    def nearest(make: Callable[[], Problem], **others: Callable[..., object]) -> Contenders:
        problem = make()
        args = on_device(problem)
        return {
            "scipy": with_scipy(problem),
            "scipy, tuned": with_scipy(problem, **TUNED),
            "pykdtree": with_pykdtree(*problem),
            "gpulab": partial(ball_query, *args),
            **{f"gpulab, {name}": partial(search, *args) for name, search in others.items()},
        }

    def first_found(make: Callable[[], Problem]) -> Contenders:
        args = on_device(make())
        return {"PhysicsNeMo": with_physicsnemo(*args), "gpulab": partial(ball_query, *args, select="any")}

    def lowest_indices() -> Contenders:
        args = on_device(pointnet_level(16, 1024, 512, 0.2, 32))
        return {"torch": partial(first_by_sorting, *args), "gpulab": partial(ball_query, *args, select="first")}

    def car_in_its_grid() -> Contenders:
        """DoMINO also searches the other way: its fixed grid is the points, and vertices are the queries."""
        vertices, grid, radius, cap = car(1, 0.1, 32)
        chosen = torch.randperm(len(vertices), generator=torch.Generator().manual_seed(0))[:8_000]
        grid, args = grid.to(device), (vertices[chosen].to(device), radius, cap)
        return {
            "PhysicsNeMo": with_physicsnemo(grid, *args),
            "gpulab": partial(ball_query, grid, *args, select="any"),
            "gpulab, PointIndex": partial(ball_query, PointIndex(grid), *args, select="any"),
            "gpulab, PointIndex, nearest": partial(ball_query, PointIndex(grid), *args),
        }

    def pairs() -> Contenders:
        points, queries, radius, _ = uniform(200_000)
        data, probes = points.double().numpy(), queries.double().numpy()
        return {
            "scipy": lambda: KDTree(data).query_ball_point(probes, radius, workers=-1, return_sorted=False),
            "scipy, tuned": lambda: KDTree(probes, **TUNED).sparse_distance_matrix(
                KDTree(data, **TUNED), radius, output_type="ndarray"
            ),
            "gpulab": partial(ball_pairs, points.to(device), queries.to(device), radius),
        }

    def ten_times(select: str) -> Contenders:
        sizes = 200_000, 2_000_000
        return {f"{size:,} points": partial(ball_query, *on_device(uniform(size)), select=select) for size in sizes}

    body = body_name()
    problems: dict[str, tuple[int, Callable[[], Problem]]] = {
        "uniform": (200_000, partial(uniform, 200_000)),
        f"{body}-fine": (2**19, partial(car, 1, 0.05, 16)),
        f"{body}-mid": (2**16, partial(car, 8, 0.25, 32)),
        f"{body}-wide": (2**13, partial(car, 64, 1.0, 128)),
    }
    for name, (size, make) in problems.items():
        yield Workload(f"nearest, {name}", size, partial(nearest, make, short=short.ball_query))
    for name, (size, make) in problems.items():
        yield Workload(f"any, {name}", size, partial(first_found, make))
    for kind in ("graded", "clusters", "outliers", "duplicates", "small clouds"):
        yield Workload(f"nearest, {kind}", 100_000, partial(nearest, partial(uneven, kind)), 5)
    yield Workload(f"any, {body} in its grid", 8_000, car_in_its_grid)
    yield Workload(f"first, PointNet++ on the {body}", 16 * 512, lowest_indices)
    yield Workload("pairs, uniform", 200_000, pairs, 5)
    for kind in (*AWKWARD, "float64 at 1e22", "equal points"):
        size = 2_000 if kind == "equal points" else 100_000
        make = partial(awkward, kind, size)
        yield Workload(f"awkward, {kind}", size, partial(nearest, make, any=partial(ball_query, select="any")), 5)
    if full:
        for select in ("nearest", "any"):
            yield Workload(f"ten times the size, {select}", 2_000_000, partial(ten_times, select), 3)


def small_car() -> Problem:
    points = car_points()[::8].contiguous()
    return points, grid_around(points, (32, 24, 24), 0.25), 0.14, 16


def counted_workloads() -> Iterator[Workload]:
    def contenders(make: Callable[[], Problem], select: str) -> Contenders:
        problem = make()
        ours = {"gpulab": partial(ball_query, *problem, select=select)}
        if select == "nearest":
            return {**ours, "gpulab, short": partial(short.ball_query, *problem)}
        return {**ours, "PhysicsNeMo": with_physicsnemo(*problem)}

    for select in ("any", "nearest"):
        yield Workload(f"counted, small uniform, {select}", 2**14, partial(contenders, partial(uniform, 2**14), select))
    for select in ("any", "nearest"):
        yield Workload(f"counted, small {body_name()}, {select}", 32 * 24 * 24, partial(contenders, small_car, select))
