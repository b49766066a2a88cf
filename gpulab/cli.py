"""The `gpulab` command. Each subcommand imports what it needs, so that most work without the workbook's extras."""

import argparse
import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from gpulab.bundle import copy_workbook
from gpulab.doctor import examine
from gpulab.export import LAYERS, export_layer, export_short

BENCHMARKS = ("ball_query", "neighbor_list", "layer_norm", "meshgraphnet")


def lab(options: argparse.Namespace) -> int:
    copied, kept = copy_workbook(options.folder)
    print(f"The workbook is in {options.folder} ({len(copied)} files copied).")
    for path in kept:
        print(f"Kept your {path}. Rename it to get a fresh copy.")
    if options.no_open:
        return 0
    importlib.import_module("jupyterlab")
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # as in most GPU containers
    first_lesson = "--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb"
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        f"--ServerApp.root_dir={options.folder.resolve()}",
        first_lesson,
        *as_root,
        *options.passed_on,
    ]
    if os.name == "posix":  # so that Ctrl-C and signals reach JupyterLab itself
        sys.stdout.flush()
        os.execv(sys.executable, command)
    return subprocess.call(command)


def doctor(options: argparse.Namespace) -> int:
    findings = examine()
    for finding in findings:
        print(f"{'works' if finding.works else 'no':<6} {finding.name:<19} {finding.detail}")
    return int(options.strict and not all(finding.works for finding in findings))


def export(options: argparse.Namespace) -> int:
    print(export_short(options.layer) if options.short else export_layer(options.layer), end="")
    return 0


def bench(options: argparse.Namespace) -> int:
    from gpulab.benchmarks.runner import run_benchmarks
    from gpulab.workbook.measure.machine import pick_device

    device = torch.device(options.device) if options.device else pick_device()
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda, but torch finds no CUDA device. Run `gpulab doctor`.")
    if options.repeats is not None and options.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, got {options.repeats}")
    output = options.output or Path(f"gpulab-{options.name}-{device.type}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    if output.exists():
        raise ValueError(f"{output} exists. Remove it, or choose another --output.")
    names = BENCHMARKS if options.name == "all" else [options.name]
    results = run_benchmarks(names, device, output, full=options.full, only=options.only, repeats=options.repeats)
    if not results.benchmarks and not results.counted:
        raise ValueError(f"no workload's name contains {options.only!r}")
    print(f"\nSaved {output}")
    statuses = [m.status for measurements in results.benchmarks.values() for m in measurements]
    return int("failed" in statuses + [work.status for work in results.counted])


def data(options: argparse.Namespace) -> int:
    from gpulab.workbook.data.files import data_folder
    from gpulab.workbook.data.structures import SOURCE, fetch_molecules

    print(*fetch_molecules(data_folder(), options.source or SOURCE), sep="\n")
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpulab", description="A workbook on making scientific ML fast on GPUs.")
    commands = parser.add_subparsers(required=True, dest="command")

    sub = commands.add_parser(
        "lab", help="copy the workbook to a folder and open it", epilog="Flags after -- go to JupyterLab."
    )
    sub.add_argument("folder", nargs="?", type=Path, default=Path("gpulab-workbook"), help="default: gpulab-workbook")
    sub.add_argument("--no-open", action="store_true", help="only copy")
    sub.set_defaults(run=lab)

    sub = commands.add_parser("doctor", help="say which back ends work here, and why not")
    sub.add_argument("--strict", action="store_true", help="exit with 1 unless all of them work")
    sub.set_defaults(run=doctor)

    about = "Print a layer as one self-contained file. To keep it: gpulab export ball_query > my_ball_query.py"
    sub = commands.add_parser("export", help="print a layer as one self-contained file", description=about)
    sub.add_argument("layer", choices=list(LAYERS))
    sub.add_argument("--short", action="store_true", help="the version that its lesson builds, with limits at the top")
    sub.set_defaults(run=export)

    sub = commands.add_parser("bench", help="time a layer beside its installed peers, and count its GPU work")
    sub.add_argument("name", choices=[*BENCHMARKS, "all"])
    sub.add_argument("--device", choices=["cpu", "cuda"], help="default: CUDA when present")
    sub.add_argument("--output", type=Path, help="the JSON file to write; default: a new one in this folder")
    sub.add_argument("--full", action="store_true", help="add the largest workloads (minutes, and 16 GB)")
    sub.add_argument(
        "--only", default="", metavar="TEXT", help="run only the workloads whose name contains this, such as 'counted'"
    )
    sub.add_argument("--repeats", type=int)
    sub.set_defaults(run=bench)

    sub = commands.add_parser("data", help="download the four benchmark molecules into GPULAB_DATA or the cache")
    sub.add_argument("action", choices=["fetch"])
    sub.add_argument("--source", metavar="URL", help="a mirror of the folder that holds them")
    sub.set_defaults(run=data)
    return parser


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    split = arguments.index("--") if arguments[:1] == ["lab"] and "--" in arguments else len(arguments)
    options = make_parser().parse_args(arguments[:split])
    options.passed_on = arguments[split + 1 :]
    try:
        return options.run(options)
    except ModuleNotFoundError as error:
        print(f'gpulab {options.command} needs {error.name}. In a checkout: pip install ".[workbook]"', file=sys.stderr)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"gpulab {options.command}: {error}", file=sys.stderr)
    return 1
