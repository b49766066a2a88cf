"""The exercises of lesson 6."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require


class SumByDestination(Exercise):
    name = "sum_by_destination"
    sizes = (0, 1, 2, 3, 5, 200)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = size // 3 + 2
        return {"e": draw.normal(size, 2), "destination": draw.whole(0, nodes - 1, size), "nodes": nodes}

    def expected(self, e: np.ndarray, destination: np.ndarray, nodes: int) -> np.ndarray:
        return scipy.sparse.coo_array((np.ones(len(e)), (destination, np.arange(len(e)))), (nodes, len(e))) @ e

    def slips(self, e: np.ndarray, destination: np.ndarray, nodes: int) -> Slips:
        last = np.zeros((nodes, e.shape[1]))
        last[destination] = e
        yield "Of two edges with one destination, only the last counts. `out[destination] += e` does that too.", last


class FirstNodeLayer(Exercise):
    name = "first_node_layer"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        meshes = min(size, 3)
        return {
            "x": draw.normal(size, 2),
            "wind": draw.normal(meshes, 3),
            "batch": draw.whole(0, meshes, size),
            "weight": draw.normal(4, 5),
        }

    def call(self, answer: Any, x: torch.Tensor, wind: torch.Tensor, batch: torch.Tensor, weight: torch.Tensor) -> Any:
        # Not at the top: it imports Triton, which must wait until `wb.start` has chosen the interpreter.
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            result = answer(x, wind, batch, weight)
        flops, least = counter.get_total_flops(), 2 * len(weight) * (x.numel() + wind.numel())
        require(flops <= least, f"it takes {flops:,} flops, not {least:,}. Likely slip: it gathers, then multiplies.")
        return result

    def expected(self, x: np.ndarray, wind: np.ndarray, batch: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.concatenate([x, wind[batch]], 1) @ weight.T


class RelativeStepTime(Exercise):
    name = "relative_step_time"
    sizes = (1, 2, 3)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        seconds = {name: draw.choice(0.5, 1.0, 3.0, 8.0) for name in ("norm", "gather", "products")}
        return {"seconds": seconds, "speed_ups": {name: draw.choice(0.5, 2.0, 5.0) for name in list(seconds)[:size]}}

    def expected(self, seconds: dict[str, float], speed_ups: dict[str, float]) -> float:
        after = np.divide(list(seconds.values()), [speed_ups.get(name, 1) for name in seconds])
        return after.sum() / sum(seconds.values())

    def slips(self, seconds: dict[str, float], speed_ups: dict[str, float]) -> Slips:
        yield "That is the speed-up. The relative time is its inverse.", 1 / self.expected(seconds, speed_ups)
        everything = dict.fromkeys(seconds, max(speed_ups.values()))
        yield "A factor applies only to its own group.", self.expected(seconds, everything)
