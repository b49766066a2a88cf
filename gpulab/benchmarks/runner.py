"""Run workloads, print their tables, and save after each one."""

import datetime
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from gpulab.benchmarks.gpu_work import count_gpu_work, gpu_work_table
from gpulab.workbook.measure.heap import release_memory
from gpulab.workbook.measure.machine import describe
from gpulab.workbook.measure.memory_cap import memory_cap
from gpulab.workbook.measure.out_of_memory import is_out_of_memory
from gpulab.workbook.measure.results import ResultFile, Results
from gpulab.workbook.measure.timing import Contenders, Measurement, Timings, compare

COUNTED = ("ball_query", "neighbor_list", "layer_norm")  # the benchmarks whose GPU work is also counted


class Workload(NamedTuple):
    name: str
    size: int
    build: Callable[[], Contenders]  # makes the inputs; the first contender is the baseline
    repeats: int = 9  # 0 for one cold run, timed and measured at once
    predicted_size: int | None = None  # of counted work: the size for which a GPU's time is predicted


def measure(workload: Workload, device: torch.device, repeats: int | None) -> list[Measurement]:
    try:
        with memory_cap(device, None):
            contenders = workload.build()
    except Exception as error:
        status = "out of memory" if is_out_of_memory(error) else "failed"
        measurements = [Measurement("inputs", status=status, reason=f"{type(error).__name__}: {error}")]
    else:
        turns = workload.repeats and (repeats or workload.repeats)
        measurements = compare(
            contenders, device, repeats=turns, warmup=min(turns, 1), memory=True, keep_going=True
        ).measurements
    for measurement in measurements:
        measurement.workload, measurement.size = workload.name, workload.size
    return measurements


def run_benchmarks(
    names: Sequence[str],
    device: torch.device,
    output: Path,
    *,
    full: bool = False,
    only: str = "",
    repeats: int | None = None,
    counted: bool = True,
) -> Results:
    from gpulab.benchmarks import meshgraphnet_counts  # which imports this file

    results = Results(datetime.date.today().isoformat(), describe(device), {})
    file = ResultFile(output)
    for name in names:
        try:
            workloads = list(importlib.import_module(f"gpulab.benchmarks.{name}").workloads(device, full))
        except Exception as error:
            status = "not available" if isinstance(error, ImportError) else "failed"
            results.benchmarks[name], workloads = [Measurement(name, status=status, reason=str(error))], []
            file.save(results)
            print(f"\n{name}: {status}: {error}")
        for workload in workloads:
            if only.lower() in workload.name.lower():
                measurements = measure(workload, device, repeats)
                results.benchmarks.setdefault(name, []).extend(measurements)
                file.save(results)
                print(f"\n{Timings(measurements, results.machine['hardware'])}", flush=True)
                release_memory()
                torch.cuda.empty_cache()
    for name in COUNTED:
        if counted and name in names and importlib.util.find_spec("warp"):
            for workload in importlib.import_module(f"gpulab.benchmarks.{name}").counted_workloads():
                if only.lower() in workload.name.lower():
                    results.counted += count_gpu_work(
                        workload.name, workload.size, workload.build, workload.predicted_size
                    )
                    file.save(results)
    if results.counted:
        print(f"\nCounted GPU work\n{gpu_work_table(results.counted)}")
    if counted and "meshgraphnet" in names and only.lower() in meshgraphnet_counts.WORKLOAD.lower():
        steps = meshgraphnet_counts.count_bars()
        results.counted += steps
        file.save(results)
        print(f"\n{meshgraphnet_counts.counts_table(steps)}")
    if results.benchmarks or results.counted:
        print(f"\nSaved {file.path}")
    return results
