"""Checkers for the lessons' exercises. Each tries an answer on random, awkward inputs."""

import contextlib
import itertools
from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from torch.utils.flop_counter import FlopCounterMode

from gpulab.workbook.lockstep.run import lockstep, obstacle
from gpulab.workbook.measure.checks import as_array, check_close
from gpulab.workbook.measure.machine import pick_device
from gpulab.workbook.measure.report import note

Answer = Callable[..., Any]
CHECKERS: dict[str, Callable[[Answer, "Draw"], None]] = {}
KERNEL_EXERCISES = {"count_in_balls"}  # checked in lockstep, where a race or an overrun is a message and no crash
MAX_STEPS = 1_000_000  # several times what a solution takes, and a few seconds of an endless loop


class Draw:
    """Seeded random inputs."""

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        self.random, self.device = np.random.default_rng(seed), device or pick_device()

    def size(self, *choices: int) -> int:
        return int(self.random.choice(choices))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.tensor(self.random.normal(size=shape), device=self.device)

    def whole(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.tensor(self.random.integers(low, high, shape), device=self.device)


def checker(function: Callable[[Answer, Draw], None]) -> Callable[[Answer, Draw], None]:
    CHECKERS[function.__name__] = function
    return function


def check_exercise(answer: Answer) -> None:
    """Try a function on its exercise, which is found by name. A wrong answer raises, and says what differs."""
    __tracebackhide__ = True
    name = answer.__name__
    if name not in CHECKERS:
        raise ValueError(f"no exercise is called {name}: keep the function's name")

    def returning(*args: Any) -> Any:
        result = answer(*args)
        require(result is not None, "it returns nothing")
        return result

    in_lockstep = name in KERNEL_EXERCISES
    if in_lockstep and (reason := obstacle()):
        note(f"Races and bounds are not checked: {reason}.")
        in_lockstep = False
    device = torch.device("cpu") if in_lockstep else pick_device()
    for seed in range(20):
        try:
            with lockstep(max_steps=MAX_STEPS) if in_lockstep else contextlib.nullcontext():
                CHECKERS[name](returning, Draw(seed, device))
        except AssertionError as error:
            raise AssertionError(f"{name} is wrong on random input {seed + 1}: {error}") from None
        except Exception as error:
            if is_unsolved(error, answer):
                print(f"{name}: not solved yet")
                return
            raise error.with_traceback(from_the_answer_on(error.__traceback__, answer)) from None
    print(f"{name}: correct on 20 random inputs")


def is_unsolved(error: Exception, answer: Answer) -> bool:
    """Libraries raise NotImplementedError too, and theirs tells of a mistake."""
    *_, (raised_in, _) = walk_tb(error.__traceback__)
    return isinstance(error, NotImplementedError) and raised_in.f_globals.get("__name__") == answer.__module__


def from_the_answer_on(traceback: TracebackType | None, answer: Answer) -> TracebackType | None:
    """Leave out the checker's own frames, which would bury the reader's."""
    frame = traceback
    while frame is not None and frame.tb_frame.f_code is not getattr(answer, "__code__", None):
        frame = frame.tb_next
    return frame or traceback


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@checker
def count_in_balls(answer: Answer, draw: Draw) -> None:
    points, queries = (
        draw.whole(-6, 6, draw.size(1, 37, 700), 3).float(),
        draw.whole(-9, 9, draw.size(1, 130), 3).float(),
    )
    radius = float(draw.size(2, 3, 5))  # whole numbers put points exactly on the sphere
    expected = KDTree(as_array(points)).query_ball_point(as_array(queries), radius, return_length=True)
    check_close(answer(points, queries, radius), expected, 0)


@checker
def cell_keys(answer: Answer, draw: Draw) -> None:
    points, size = (draw.whole(-12, 12, 300, 3) + 0.5) / 4, float(draw.size(1, 2))
    # Too small a stride for an axis makes one of these share a key with the next cell along another.
    strides = [2**power for power in range(4, 20)] + [10**power for power in range(1, 7)]
    far = [[0, 0, n] for n in strides] + [[0, n, 0] for n in strides] + [[1, 0, 0], [0, 1, 0]]
    points[: len(far)] = (points.new_tensor(far) + 0.5) * size
    cells, keys = np.floor(as_array(points) / size), as_array(answer(points, size))
    require(keys.shape == (300,) and keys.dtype.kind in "iu", f"expected 300 integers, got {keys.dtype} {keys.shape}")
    for a, b in np.argwhere((cells[:, None] == cells).all(-1) != (keys[:, None] == keys))[:1]:
        raise AssertionError(f"points in the cells {cells[a]} and {cells[b]} get the keys {keys[a]} and {keys[b]}")


@checker
def neighborhood_mean(answer: Answer, draw: Draw) -> None:
    features, cap = draw.normal(50, 4), draw.size(1, 6)
    indices = draw.whole(0, 50, 30, cap).masked_fill(
        torch.arange(cap, device=draw.device) >= draw.whole(0, cap + 1, 30, 1), -1
    )
    rows = [as_array(features)[row[row >= 0]] for row in as_array(indices)]
    check_close(answer(features, indices), np.array([row.mean(0) if len(row) else np.zeros(4) for row in rows]), 1e-6)


@checker
def images_needed(answer: Answer, draw: Draw) -> None:
    cell, cutoff = 2 * draw.normal(3, 3), float(draw.size(1, 5))
    heights = 1 / np.linalg.norm(np.linalg.inv(as_array(cell)), axis=0)
    check_close(answer(cell, cutoff), np.ceil(cutoff / heights), 0)


@checker
def must_rebuild(answer: Answer, draw: Draw) -> None:
    for move in (0.3, 0.49, 0.51, 0.9):
        reference, skin = 9 * draw.normal(40, 3), float(draw.size(1, 2))
        lengths = torch.full((40, 1), 0.29, device=draw.device).index_fill(0, draw.whole(0, 40, 1), move) * skin
        positions = reference + lengths * torch.nn.functional.normalize(draw.normal(40, 3))
        said = bool(answer(positions, reference, skin))
        require(said == (move > 0.5), f"it says {said} when the largest move is {move} times the skin")


@checker
def spring_forces(answer: Answer, draw: Draw) -> None:
    positions = draw.normal(12, 3).requires_grad_()
    i, j = edge_index = draw.whole(0, 10, 2, draw.size(0, 3, 60))
    vectors = positions[j] - positions[i] + draw.normal(len(i), 3)
    (gradient,) = torch.autograd.grad(vectors.square().sum() / 2, positions)
    check_close(answer(edge_index, vectors.detach(), 12), -gradient, 1e-6)


@checker
def backward_bytes(answer: Answer, draw: Draw) -> None:
    x = torch.empty(
        draw.size(10**5, 1_200_000),
        draw.size(128, 1000),
        dtype=[torch.half, torch.float][draw.size(0, 1)],
        device="meta",
    )
    check_close(float(answer(*x.shape, x.itemsize)), float(3 * x.nbytes), 0.02)


@checker
def merge_moments(answer: Answer, draw: Draw) -> None:
    a, b = as_array(draw.normal(draw.size(1, 9))) + 1e8, as_array(draw.normal(draw.size(2, 100))) + 1e8 + 3
    moments = [(len(values), values.mean(), values.var() * len(values)) for values in (a, b, np.r_[a, b])]
    for got, expected, tolerance in zip(answer(*moments[:2]), moments[2], (0, 1e-13, 1e-6), strict=True):
        check_close(np.float64(got), np.float64(expected), tolerance)


@checker
def partial_weight_gradients(answer: Answer, draw: Draw) -> None:
    rows, programs = draw.size(3, 64, 1001), draw.size(4, 7)
    dy, normalized = draw.normal(rows, 5), draw.normal(rows, 5)
    owners = scipy.sparse.coo_array((np.ones(rows), (np.arange(rows) % programs, np.arange(rows))), (programs, rows))
    check_close(answer(dy, normalized, programs), owners @ as_array(dy * normalized), 1e-6)


@checker
def sum_by_destination(answer: Answer, draw: Draw) -> None:
    count = draw.size(0, 5, 200)
    e, destination = draw.normal(count, 3), draw.whole(0, 9, count)
    incidence = scipy.sparse.coo_array((np.ones(count), (as_array(destination), np.arange(count))), (12, count))
    check_close(answer(e, destination, 12), incidence @ as_array(e), 1e-6)


@checker
def first_node_layer(answer: Answer, draw: Draw) -> None:
    x, wind, batch, weight = draw.normal(200, 6), draw.normal(3, 10), draw.whole(0, 3, 200), draw.normal(8, 16)
    with FlopCounterMode(display=False) as counter:
        result = answer(x, wind, batch, weight)
    check_close(result, torch.cat([x, wind[batch]], 1) @ weight.T, 1e-6)
    least = 2 * 8 * (x.numel() + wind.numel())
    require(
        counter.get_total_flops() <= least,
        f"the values are right, but it takes {counter.get_total_flops():,} flops, not {least:,}",
    )


@checker
def relative_step_time(answer: Answer, draw: Draw) -> None:
    seconds = dict(zip(("products", "norm", "gather"), draw.random.uniform(0.1, 9, 3), strict=True))
    speed_ups = {name: draw.random.uniform(0.5, 20) for name in list(seconds)[draw.size(0, 1, 2) :]}
    after = np.divide(list(seconds.values()), [speed_ups.get(name, 1) for name in seconds])
    check_close(float(answer(seconds, speed_ups)), after.sum() / sum(seconds.values()), 1e-6)


@checker
def from_zero_padded(answer: Answer, draw: Draw) -> None:
    counts = draw.whole(0, 6, 2, 9)
    indices = draw.whole(0, 4, 2, 9, 5) * (torch.arange(5, device=draw.device) < counts[..., None])
    expected = as_array(indices).copy()
    for cloud, query in itertools.product(range(2), range(9)):
        expected[cloud, query, int(counts[cloud, query]) :] = -1
    check_close(answer(indices, counts), expected, 0)


@checker
def halo_depths(answer: Answer, draw: Draw) -> None:
    edge_index, owned, depth = draw.whole(0, 60, 2, 90), draw.whole(0, 12, 60) == 0, draw.size(1, 2, 4)
    owned[0] = True
    backwards = scipy.sparse.csr_array((np.ones(90), tuple(as_array(edge_index)[::-1].astype(np.int32))), (60, 60))
    hops = dijkstra(backwards, indices=np.flatnonzero(as_array(owned)), unweighted=True, min_only=True)
    check_close(answer(edge_index, owned, depth), np.where(hops <= depth, hops, -1), 0)
