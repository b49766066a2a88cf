"""Rewrite the tables of docs/benchmarks.md from the files in data/results. In a checkout, run `make tables`.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end of table -->`, where NAME is a key of `tables`.
Only the files named here are read, so that a reader's own results in that folder leave the page as it is.
"""

import re
from pathlib import Path

from gpulab.benchmarks.gpu_work import counted_cells
from gpulab.benchmarks.meshgraphnet_counts import WORKLOAD, counts_table
from gpulab.lockstep.tables import Table
from gpulab.workbook.measure.report import format_bytes, format_seconds
from gpulab.workbook.measure.results import CountedWork, load_results
from gpulab.workbook.measure.timing import Measurement

PAGE, RESULTS = Path("docs/benchmarks.md"), Path("data/results")
REGION = re.compile(r"<!-- table: (.+?) -->\n(?:\|.*\n|\n)*<!-- end of table -->")
NOT_RUN = "not run"
COUNTS = ["Instructions", "Sectors", "Active lanes", "Launches"]
NORM = "counted, LayerNorm, "
FIG_10_BASELINE = "DGL + nn.LayerNorm"

Row = dict[str, Measurement]  # by contender
Rows = dict[str, Row]  # by workload


def read_rows(path: Path) -> Rows:
    rows: Rows = {}
    for measurements in load_results(path).benchmarks.values():
        for measurement in measurements:
            rows.setdefault(measurement.workload, {})[measurement.name] = measurement
    return rows


def starting_with(prefix: str, rows: Rows) -> Rows:
    return {workload.removeprefix(prefix): row for workload, row in rows.items() if workload.startswith(prefix)}


def with_contender(name: str, rows: Rows) -> Rows:
    return {workload: row for workload, row in rows.items() if name in row}


def time_cell(measurement: Measurement | None, baseline: Measurement) -> str:
    if measurement is None or measurement.status != "ok":
        return NOT_RUN
    time = format_seconds(measurement.median)
    if measurement is baseline:
        return time
    ratio = measurement.median / baseline.median
    return f"{time} ({ratio:.2f}x)" if ratio < 1.2 else f"{time} ({ratio:.1f}x)"


def memory_cell(measurement: Measurement | None) -> str:
    if measurement is None or measurement.peak_bytes is None:
        return NOT_RUN
    return format_bytes(measurement.peak_bytes)


def contenders(rows: Rows, baseline: str) -> list[str]:
    """The baseline, and then all others that ran on any workload."""
    ran = [name for row in rows.values() for name, measurement in row.items() if measurement.status == "ok"]
    return list(dict.fromkeys([baseline, *ran]))


def times(rows: Rows, baseline: str = "gpulab", title: str = "Work") -> Table:
    names = contenders(rows, baseline)
    cells = []
    for workload, row in rows.items():
        cells.append([workload, *(time_cell(row.get(name), row[baseline]) for name in names)])
    return Table([title, *names], cells)


def peaks(rows: Rows, baseline: str = "gpulab") -> Table:
    names = contenders(rows, baseline)
    cells = []
    for workload, row in rows.items():
        cells.append([workload, *(memory_cell(row.get(name)) for name in names)])
    return Table(["Peak memory", *names], cells)


def growth(balls: Rows, atoms: Rows) -> Table:
    pairs = {}  # a label, and the measurements at the small and at the large size
    for select, row in starting_with("ten times the size, ", balls).items():
        pairs[f'ball query, "{select}", from 200,000 points'] = row["200,000 points"], row["2,000,000 points"]
    for name in ("gpulab", "vesin"):
        small, large = atoms["solvated DHFR, tiled 2x2x1"], atoms["solvated DHFR, tiled 20x2x1"]
        pairs[f"neighbor list, {name}, from {small[name].size:,} atoms"] = small[name], large[name]
    small, large = atoms["ALA2 x 1024"], atoms["ALA2 x 10240"]
    pairs["neighbor list, gpulab, from 1,024 molecules"] = small["gpulab"], large["gpulab"]
    for target in ("energy", "forces"):
        rows = starting_with(f"SchNet's backward pass from the {target}, ", atoms)
        label = f"SchNet's backward pass of a loss on the {target}, from 4,000 atoms"
        pairs[label] = rows["4,000 atoms"]["SchNet"], rows["40,000 atoms"]["SchNet"]

    cells = []
    for label, (before, after) in pairs.items():
        assert before.peak_bytes and after.peak_bytes
        cells.append([label, f"{after.median / before.median:.1f}x", f"{after.peak_bytes / before.peak_bytes:.1f}x"])
    return Table(["Work", "Time grows", "Peak memory grows"], cells)


def hardware(path: Path) -> str:
    return load_results(path).machine["hardware"]


def low_memory(path: Path) -> Table:
    rows = read_rows(path)
    steps = [measurement for row in rows.values() for measurement in row.values()]
    cells = [[f"{step.size:,}", format_seconds(step.median), memory_cell(step)] for step in steps]
    return Table([f"Nodes ({hardware(path)})", "Time", "Peak memory"], cells)


def float64_cell(work: CountedWork) -> str:
    return f"{work.counts['float64_instructions'] / work.size:,.1f}"


def counted_searches(counted: list[CountedWork]) -> Table:
    cells = [
        [work.workload.removeprefix("counted, "), work.name, *counted_cells(work), float64_cell(work)]
        for work in counted
        if not work.workload.startswith((NORM, WORKLOAD))
    ]
    return Table(["Workload", "Contender", *COUNTS, "Float64 instructions"], cells)


def counted_norms(counted: list[CountedWork]) -> Table:
    cells = []
    for work in counted:
        if work.workload.startswith(NORM) and work.predicted:
            time = format_seconds(work.predicted["seconds"]), work.predicted["limit"]
            cells.append([work.workload.removeprefix(NORM), work.name, *counted_cells(work), *time])
    return Table(["Pass", "Contender", *COUNTS, "Predicted time", "Its limit"], cells)


def tables(folder: Path) -> dict[str, Table]:
    balls = read_rows(folder / "cpu-ball-query.json")
    atoms = read_rows(folder / "cpu-neighbor-list.json")
    norms = read_rows(folder / "cpu-layer-norm.json")
    steps = read_rows(steps_file := folder / "cpu-meshgraphnet.json")
    counted = [work for work in load_results(folder / "counted-gpu-work.json").counted if work.status == "ok"]
    kept_index = with_contender("gpulab, PointIndex", starting_with("any, ", balls))
    first_found = {name: row for name, row in starting_with("any, ", balls).items() if name not in kept_index}
    return {
        "nearest": times(starting_with("nearest, ", balls)),
        "any": times(first_found),
        "kept index": times(kept_index),
        "first": times(starting_with("first, ", balls)),
        "pairs": times(starting_with("pairs, ", balls)),
        "neighbor list": times(with_contender("torchmd-net", atoms)),
        "small systems": times(starting_with("100 calls, ", atoms)),
        "inference": times(starting_with("inference, ", atoms), "SchNet"),
        "backward": times(starting_with("backward, ", atoms)),
        "skin": times(with_contender("gpulab, no skin", atoms)),
        "awkward points": times(starting_with("awkward, ", balls)),
        "awkward atoms": times(starting_with("awkward, ", atoms)),
        "awkward atoms, memory": peaks(starting_with("awkward, ", atoms)),
        "growth": growth(balls, atoms),
        "layer norm": times(norms, "gpulab, auto"),
        "meshgraphnet": times(steps, FIG_10_BASELINE, f"Work ({hardware(steps_file)})"),
        "meshgraphnet, memory": peaks(steps, FIG_10_BASELINE),
        "meshgraphnet, counted": counts_table(load_results(folder / "counted-meshgraphnet.json").counted),
        "low memory": low_memory(folder / "cpu-meshgraphnet-low-memory.json"),
        "counted": counted_searches(counted),
        "counted layer norm": counted_norms(counted),
    }


def as_markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def with_tables(page: str, folder: Path) -> str:
    """The page with every marked region written afresh."""
    fresh = tables(folder)
    if odd_ones := set(REGION.findall(page)) ^ set(fresh):
        raise ValueError(f"the page's marks do not match the tables, or enclose other text: {sorted(odd_ones)}")
    for name, table in fresh.items():
        if not table.rows:
            raise ValueError(f"the files in {folder} hold no workload for the table {name!r}")

    def rewritten(region: re.Match[str]) -> str:
        return f"<!-- table: {region[1]} -->\n\n{as_markdown(fresh[region[1]])}\n\n<!-- end of table -->"

    return REGION.sub(rewritten, page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), RESULTS), encoding="utf-8")
