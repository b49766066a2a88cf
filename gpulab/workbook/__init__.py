"""The lessons' tools: timing, profiling, checks and plots. They work on any torch code."""

from gpulab.workbook.checks import (
    check_ball_pairs,
    check_ball_query,
    check_close,
    check_neighbors,
    check_periodic_neighbors,
)
from gpulab.workbook.display import Table, note
from gpulab.workbook.geometry import read_mesh, read_points
from gpulab.workbook.kernels import run_kernel
from gpulab.workbook.lockstep.run import lockstep
from gpulab.workbook.machine import hardware
from gpulab.workbook.memory import peak_memory
from gpulab.workbook.plots import plot_bars, plot_breakdowns, plot_relative, show
from gpulab.workbook.profiling import breakdown
from gpulab.workbook.results import load_results, recorded
from gpulab.workbook.session import start
from gpulab.workbook.structures import read_structure
from gpulab.workbook.timing import compare, copy_bandwidth, sweep

__all__ = [
    "Table",
    "breakdown",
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
    "read_mesh",
    "read_points",
    "read_structure",
    "recorded",
    "run_kernel",
    "show",
    "start",
    "sweep",
]
