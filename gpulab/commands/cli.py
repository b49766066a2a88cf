"""The `gpulab` command. Each subcommand imports what it needs, so that most work without the workbook's extras."""

import argparse
import datetime
import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from gpulab.bundle import Copy, copy_workbook, place_of_result
from gpulab.commands.doctor import examine
from gpulab.commands.export import LAYERS, export_layer, export_short

BENCHMARKS = ("ball_query", "neighbor_list", "layer_norm", "meshgraphnet")


def report_copy(folder: Path, done: Copy) -> None:
    print(f"The workbook is in {folder} ({len(done.added)} files copied).")
    for name in done.edited:
        print(f"Kept your {folder / name}. Rename it to get a fresh copy.")
    groups = {
        "These were unchanged since release 0.1.0, and are now up to date:": done.updated,
        "These are from release 0.1.0 and hold your edits or outputs, so they were kept:": done.old_edited,
        "These are from release 0.1.0, unchanged, and no longer used. You can delete them:": done.old_unchanged,
    }
    for heading, names in groups.items():
        if names:
            print(heading, *[folder / name for name in sorted(names)], sep="\n  ")
    print(f"Start with {folder / done.start}.")


def open_jupyterlab(folder: Path, lesson: Path, flags: list[str]) -> int:
    importlib.import_module("jupyterlab")
    # Its terminals inherit both: they start in the workbook, and find the `gpulab` command.
    os.chdir(folder)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={Path.cwd()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{lesson.as_posix()}")
    if os.name != "posix":
        return subprocess.call([*command, *flags])
    if os.geteuid() == 0:  # as in most GPU containers
        command.append("--allow-root")
    if not sys.stdout.isatty() and not any("terminado_settings" in flag for flag in flags):
        # JupyterLab would now give each terminal a login shell, which may reset PATH.
        settings = {"shell_command": [os.environ.get("SHELL") or "sh"]}
        command.append(f"--ServerApp.terminado_settings={settings}")
    sys.stdout.flush()
    os.execv(sys.executable, [*command, *flags])  # so that Ctrl-C and signals reach JupyterLab itself


def lab(options: argparse.Namespace) -> int:
    done = copy_workbook(options.folder)
    report_copy(options.folder, done)
    return 0 if options.no_open else open_jupyterlab(options.folder, done.start, options.passed_on)


def doctor(options: argparse.Namespace) -> int:
    findings = examine()
    print(*findings, sep="\n")
    return int(options.strict and not all(finding.works for finding in findings))


def export(options: argparse.Namespace) -> int:
    print(export_short(options.layer) if options.short else export_layer(options.layer), end="")
    return 0


def bench(options: argparse.Namespace) -> int:
    from gpulab.benchmarks.runner import run_benchmarks
    from gpulab.workbook.measure.machine import pick_device
    from gpulab.workbook.measure.results import reserved

    device = torch.device(options.device) if options.device else pick_device()
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda, but torch finds no CUDA device. Run `gpulab doctor`.")
    if options.repeats is not None and options.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, got {options.repeats}")
    output = options.output or Path(f"gpulab-{options.name}-{device.type}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    output = place_of_result(output)
    names = BENCHMARKS if options.name == "all" else [options.name]
    with reserved(output):
        results = run_benchmarks(names, device, output, full=options.full, only=options.only, repeats=options.repeats)
    if not results.benchmarks and not results.counted:
        raise ValueError(f"no workload's name contains {options.only!r}")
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
    about = "the JSON file to write (default: a new one here). In a workbook, data/results/ is the lessons' folder"
    sub.add_argument("--output", type=Path, help=about)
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
