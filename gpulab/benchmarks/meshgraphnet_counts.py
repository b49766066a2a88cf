"""For each bar of Fig. 10, what a step at the published size moves, multiplies and keeps, in half precision."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpulab.benchmarks.gpu_work import GPU
from gpulab.benchmarks.meshgraphnet import BARS, Bar
from gpulab.benchmarks.meshgraphnet_traffic import LAYERS, NODES, both_passes, without_values
from gpulab.layers.layer_norm.backends import import_fault
from gpulab.layers.torch_internals import TorchDispatchMode, inductor_until, inductors_bytes
from gpulab.lockstep import lockstep
from gpulab.lockstep.model import GPUS
from gpulab.lockstep.tables import Table
from gpulab.workbook.data.files import FileName
from gpulab.workbook.measure.kept import kept_storages
from gpulab.workbook.measure.report import format_seconds
from gpulab.workbook.measure.results import CountedWork, load_results
from gpulab.workbook.measure.traffic import bytes_moved

WORKLOAD = "counted, MeshGraphNet at the published size"
SMALL_NODES = 128, 256  # whole tiles, and more than one, as at the published size
PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}


@dataclasses.dataclass
class StepCount:
    bytes_moved: int = 0
    operations: int = 0  # the multiplications and additions of matrix products
    bytes_kept: int = 0  # for the backward pass


class Products(TorchDispatchMode):
    """While it is active, it counts the operations of torch's matrix products."""

    def __init__(self, count: StepCount) -> None:
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in PRODUCTS:
            *_, left, right = (value for value in args if isinstance(value, torch.Tensor))
            self.count.operations += 2 * left.numel() * right.shape[-1]
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting_kept(count: StepCount) -> Iterator[None]:
    with kept_storages() as storages:
        yield
    count.bytes_kept = sum(storage.nbytes() for storage in storages)


def count_ops(step: Callable[[], None]) -> StepCount:
    count = StepCount()
    with counting_kept(count), Products(count):
        count.bytes_moved = bytes_moved(step)
    return count


def count_compiled(backend: str, nodes: int, layers: int) -> StepCount:
    """Inductor counts each part's bytes. In place of its kernels, the part's ops then run, on fake tensors."""
    count = StepCount()

    def counted_part(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        ops = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        moved = inductors_bytes(graph, inputs, **options)

        def run(inputs: list[Any]) -> Any:
            count.bytes_moved += moved
            with Products(count):
                return ops(*inputs)

        return run

    with without_values(backend), counting_kept(count):
        both_passes(backend, True, nodes, layers, inductor_until(counted_part))()
    return count


def count_with_values(backend: str, nodes: int, layers: int) -> StepCount:
    """On real tensors, which kernels need."""
    with lockstep(check=False) as run:
        count = count_ops(both_passes(backend, True, nodes, layers))
    count.operations += sum(work.tensor_flops.total() for record in run._records.values() for work in record.work)
    return count


def extended(backend: str, nodes: int, layers: int) -> StepCount:
    """From four small steps. Each count is a straight line in the nodes, and another in the blocks."""
    small, large = SMALL_NODES
    at_full_size = []
    for blocks in (1, 2):
        first, second = (np.array(dataclasses.astuple(count_with_values(backend, n, blocks))) for n in SMALL_NODES)
        at_full_size.append(first + (second - first) * (nodes - small) / (large - small))
    one, two = at_full_size
    return StepCount(*map(round, one + (two - one) * (layers - 1)))


def count_step(bar: Bar, nodes: int = NODES, layers: int = LAYERS) -> StepCount:
    """The forward and the backward pass. Every LayerNorm but `nn.LayerNorm` is taken for torch's with half output."""
    if bar.compiled:
        return count_compiled(bar.backend, nodes, layers)
    if bar.backend == "triton":
        return extended(bar.backend, nodes, layers)
    with without_values(bar.backend):
        return count_ops(both_passes(bar.backend, bar.kernel is not None, nodes, layers))


def counted_as(name: str) -> str:
    """What is counted for a bar. Transformer Engine's kernels are not, so no count has their name."""
    return name.replace("Transformer Engine", "torch's kernel, half output")


def shortest_time(count: StepCount) -> dict[str, Any]:
    gpu = GPUS[GPU]
    limits = {"main memory": count.bytes_moved / gpu.bandwidth, "tensor cores": count.operations / gpu.tensor_flops}
    limit = max(limits, key=limits.__getitem__)
    return {"gpu": GPU, "size": NODES, "seconds": limits[limit], "limit": limit}


def count_bars() -> list[CountedWork]:
    rows = []
    for name, bar in {counted_as(name): bar for name, bar in BARS.items()}.items():
        rows.append(row := CountedWork(name, WORKLOAD, NODES))
        if bar.backend == "triton" and (reason := import_fault("triton")):
            row.status, row.reason = "not available", f"needs Triton, and {reason}"
            continue
        try:
            count = count_step(bar)
            row.counts, row.predicted = dataclasses.asdict(count), shortest_time(count)
        except Exception as error:
            lacks_a_library = isinstance(error.__cause__ or error, ImportError)
            row.status, row.reason = (
                "not available" if lacks_a_library else "failed",
                f"{type(error).__name__}: {error}",
            )
    return rows


def recorded_counts(name: FileName = "../data/results/counted-meshgraphnet.json") -> dict[str, StepCount]:
    """By bar, from a file of `gpulab bench meshgraphnet --only counted`."""
    counts = {work.name: work.counts for work in load_results(name).counted if work.status == "ok"}
    return {bar: StepCount(**counts[counted_as(bar)]) for bar in BARS if counted_as(bar) in counts}


def counts_table(counted: list[CountedWork]) -> Table:
    rows = []
    for work in counted:
        if work.predicted is None:
            rows.append([work.name, "", "", "", "", f"{work.status}: {work.reason}"])
            continue
        count, time = StepCount(**work.counts), work.predicted
        moved, kept = f"{count.bytes_moved / 1e9:.0f} GB", f"{count.bytes_kept / 1e9:.1f} GB"
        operations = f"{count.operations / 1e12:.1f} trillion"
        rows.append([work.name, moved, operations, kept, format_seconds(time["seconds"]), time["limit"]])
    return Table(
        ["Contender", "Bytes moved", "Operations in products", "Bytes kept", "Predicted time", "Its limit"],
        rows,
        f"Counted for MeshGraphNet with {NODES:,} nodes and {LAYERS} blocks, under float16 autocast. The times are "
        f"predicted from an {GPU}'s peak rates.",
    )
