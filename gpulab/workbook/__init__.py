"""The lessons' tools: timing, profiling, checks and plots. They work on any torch code."""

from gpulab.lockstep import lockstep, run_cuda, run_kernel
from gpulab.lockstep.tables import Table
from gpulab.workbook.data.meshes import read_fields, read_mesh, read_points
from gpulab.workbook.data.structures import read_structure
from gpulab.workbook.drawing.plots import plot_bars, plot_breakdowns, plot_relative, show
from gpulab.workbook.lessons.progress import progress
from gpulab.workbook.measure.checks import (
    check_ball_pairs,
    check_ball_query,
    check_close,
    check_neighbors,
    check_periodic_neighbors,
)
from gpulab.workbook.measure.machine import hardware
from gpulab.workbook.measure.peak import peak_memory
from gpulab.workbook.measure.profiling import breakdown
from gpulab.workbook.measure.report import note
from gpulab.workbook.measure.results import load_results, recorded
from gpulab.workbook.measure.timing import compare, copy_bandwidth, sweep
from gpulab.workbook.measure.traffic import bytes_moved
from gpulab.workbook.one_change import before_and_after
from gpulab.workbook.session import start

__all__ = [
    "Table",
    "before_and_after",
    "breakdown",
    "bytes_moved",
    "check_ball_pairs",
    "check_ball_query",
    "check_close",
    "check_neighbors",
    "check_periodic_neighbors",
    "compare",
    "copy_bandwidth",
    "hardware",
    "load_results",
    "lockstep",
    "note",
    "peak_memory",
    "plot_bars",
    "plot_breakdowns",
    "plot_relative",
    "progress",
    "read_fields",
    "read_mesh",
    "read_points",
    "read_structure",
    "recorded",
    "run_cuda",
    "run_kernel",
    "show",
    "start",
    "sweep",
]
