"""How long a GPU would take over one launch: each resource's work over its published rate. The largest sets the time.

docs/prediction.md gives the source of each rate, and the model's error.
"""

from typing import NamedTuple

from gpulab.lockstep.counts import Work


class Gpu(NamedTuple):
    processors: int
    clock: float  # cycles a second
    float32_lanes: int  # in each processor
    float64_lanes: int
    bandwidth: float  # bytes a second
    tensor_flops: float  # operations a second of the tensor cores, on dense matrices in half precision
    cycles_a_pass: int = 1  # of shared memory
    tensor_types: tuple[str, ...] = ("f16", "bf16", "tf32")


GPUS = {
    "T4": Gpu(40, 1.59e9, 64, 2, 320e9, 65e12, cycles_a_pass=2, tensor_types=("f16",)),
    "L4": Gpu(58, 2.04e9, 128, 2, 300e9, 121e12),
    "RTX A6000": Gpu(84, 1.80e9, 128, 2, 768e9, 155e12),
    "A100": Gpu(108, 1.41e9, 64, 32, 1555e9, 312e12),  # with 40 GB
    "H100": Gpu(132, 1.98e9, 128, 64, 3350e9, 989e12),  # SXM
}
WARPS_TO_FILL = 16  # a processor has 4 schedulers, and a warp waits 4 cycles for a result
LAUNCH_SECONDS = 3e-6


def share_at_work(work: Work, gpu: Gpu, scale: float) -> float:
    """A block runs on one processor, which needs enough warps. One that does half the longest's work counts half."""
    warps = work.instructions / work.longest_warp
    return min(1, scale * min(work.blocks, warps / WARPS_TO_FILL) / gpu.processors)


def product_rate(gpu: Gpu, kind: str) -> float:
    """Operations a second. A type that the tensor cores lack falls to the float32 lanes, which do two each cycle."""
    if kind not in gpu.tensor_types:
        return 2 * gpu.float32_lanes * gpu.processors * gpu.clock
    return gpu.tensor_flops / 2 if kind == "tf32" else gpu.tensor_flops


def seconds_by_resource(work: Work, gpu: Gpu, scale: float) -> dict[str, float]:
    speed = share_at_work(work, gpu, scale) / scale
    cycles_a_second = speed * gpu.processors * gpu.clock  # of all processors together
    return {
        "instruction issue": work.instructions * 32 / gpu.float32_lanes / cycles_a_second,
        "float64": work.float64_instructions * 32 / gpu.float64_lanes / cycles_a_second,
        "tensor cores": sum(flops / product_rate(gpu, kind) for kind, flops in work.tensor_flops.items()) / speed,
        "128-byte lines": work.half_lines / cycles_a_second,  # 64 bytes a cycle: between a hit and a miss
        "shared-memory passes": work.passes * gpu.cycles_a_pass / cycles_a_second,
        "main memory": work.sectors * 32 / (speed * gpu.bandwidth),
        # Further blocks bring addresses of their own, but would still share a total, or a histogram's bins.
        "atomics on one address": max(work.turns, scale * work.common_turns) / gpu.clock,
        "launches": LAUNCH_SECONDS,
    }
