"""Count what each contender's Warp kernels would ask of a GPU, with `lockstep`, on any machine."""

import dataclasses
from collections.abc import Callable

from gpulab.lockstep import Counts, lockstep, obstacle
from gpulab.lockstep.tables import Table
from gpulab.workbook.measure.results import CountedWork
from gpulab.workbook.measure.timing import Contenders


def count_gpu_work(workload: str, size: int, build: Callable[[], Contenders]) -> list[CountedWork]:
    if reason := obstacle():
        return [CountedWork("gpulab", workload, size, status="not available", reason=reason)]
    try:
        contenders = build()
    except Exception as error:
        return [CountedWork("inputs", workload, size, status="failed", reason=f"{type(error).__name__}: {error}")]
    rows = []
    for name, function in contenders.items():
        rows.append(row := CountedWork(name, workload, size))
        if isinstance(function, str):
            row.status, row.reason = "not available", function
            continue
        try:
            with lockstep(check=False) as run:  # the peers follow pointers of their own
                function()
            row.counts = dataclasses.asdict(run.total)
        except Exception as error:
            row.status, row.reason = "failed", f"{type(error).__name__}: {error}"
    return rows


def gpu_work_table(counted: list[CountedWork]) -> Table:
    def cells(work: CountedWork) -> list[object]:
        if work.status != "ok":
            return ["", "", "", "", f"{work.status}: {work.reason}"]
        counts = Counts(**work.counts)
        sectors = counts.load_sectors + counts.store_sectors
        each = (f"{total / work.size:,.0f}" for total in (counts.instructions, sectors))
        return [*each, f"{counts.active_lanes:.0%}", counts.launches, ""]

    return Table(
        ["workload", "contender", "instructions", "sectors", "active lanes", "launches", ""],
        [[work.workload.removeprefix("counted, "), work.name, *cells(work)] for work in counted],
        "Counted in the PTX for sm_90: warp instructions and 32-byte sectors for each query or atom, over all Warp "
        "launches.\nSorts, and PhysicsNeMo's grid build, are not counted. A count is not a time.",
    )
