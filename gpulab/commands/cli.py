"""The `gpulab` command's parser, which passes the options to `run` in the subcommand's file.

Import nothing of gpulab here: gpulab_command.py runs this file on its own, before torch is loaded.
"""

import argparse
import importlib
import re
import sys
from pathlib import Path

LAYERS = ("ball_query", "neighbor_list", "layer_norm")
BENCHMARKS = (*LAYERS, "meshgraphnet")


def version() -> str:
    return re.findall(r'__version__ = "(.+)"', (Path(__file__).parents[1] / "__init__.py").read_text())[0]


def device_name(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda, or a GPU by its number, such as cuda:1, got {text!r}")
    return text


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpulab", description="A workbook on making scientific ML fast on GPUs.")
    parser.add_argument("--version", action="version", version=f"gpulab {version()}", help="show the version and exit")
    commands = parser.add_subparsers(required=True, dest="command")

    about = "Add missing files, update those that you have not changed, and keep the rest. Then open JupyterLab."
    flags = "Flags after -- go to JupyterLab."
    add = commands.add_parser(
        "lab", help="copy the workbook to a folder and open it", description=about, epilog=flags
    ).add_argument
    add("folder", nargs="?", type=Path, default=Path("gpulab-workbook"), help="default: gpulab-workbook")
    add("--no-open", action="store_true", help="only copy")

    add = commands.add_parser("doctor", help="say which back ends work here, and why not").add_argument
    add("--strict", action="store_true", help="exit with 1 unless all of them work")

    about = (
        "Print a layer as one self-contained file. Start with the short one: "
        "gpulab export ball_query --short > my_ball_query.py. Without --short, the file has every option."
    )
    add = commands.add_parser("export", help="print a layer as one self-contained file", description=about).add_argument
    add("layer", choices=LAYERS, help="the layer to print")
    add("--short", action="store_true", help="the main call alone, short enough to review, with limits at the top")

    add = commands.add_parser("bench", help="time a layer beside its peers, and count its GPU work").add_argument
    add("name", choices=[*BENCHMARKS, "all"], help="the benchmark to run")
    add("--device", type=device_name, help="cpu, cuda, or one GPU, such as cuda:1 (default: cuda when present)")
    about = "the JSON file to write (default: a new one here). In a workbook, data/results/ is the lessons' folder"
    add("--output", type=Path, metavar="FILE", help=about)
    add("--full", action="store_true", help="add the largest workloads (minutes, and 16 GB)")
    add("--only", default="", metavar="TEXT", help="run only the workloads whose name contains this, such as 'counted'")
    about = "timed runs of each contender (default: 3 to 9, by workload). A single cold run is never repeated"
    add("--repeats", type=positive_integer, metavar="N", help=about)

    add = commands.add_parser("data", help="download the four benchmark molecules").add_argument
    add("action", choices=["fetch"], help="download the molecules into GPULAB_DATA, or else into the cache")
    add("--source", metavar="URL", help="a mirror of the folder that holds them")
    return parser


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    passed_on = {}
    if arguments[:1] == ["lab"] and "--" in arguments:
        split = arguments.index("--")
        arguments, passed_on = arguments[:split], {"jupyter_flags": arguments[split + 1 :]}
    options = vars(make_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        return importlib.import_module(f"gpulab.commands.{command}").run(**options, **passed_on)
    except ModuleNotFoundError as error:
        print(f'gpulab {command} needs {error.name}. In a checkout: pip install ".[workbook]"', file=sys.stderr)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"gpulab {command}: {error}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
