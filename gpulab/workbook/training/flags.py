"""The flags of `train_parts`, and what can be checked of them before any file is read."""

import argparse
import math
from pathlib import Path

import torch

from gpulab.workbook.training.prediction import check_output, same_file

LEARNING_RATE = 1e-3
DESCRIPTION = """Train MeshGraphNet, with a part of each mesh for each rank, and resume from the last checkpoint.

With --targets it learns those fields of your files. Without --targets it fits the built-in flow
round a cylinder, even on your own --mesh, and reads no field.

  python -m gpulab.workbook.train_parts --checkpoint run.pt --mesh a.vtu b.vtu c.vtu --targets p U
  torchrun --standalone --nproc-per-node 2 -m gpulab.workbook.train_parts --checkpoint run.pt
"""


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="train_parts", description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--checkpoint", type=path, required=True, metavar="FILE", help="written as it goes; resumed from if it exists")
    add("--mesh", type=path, nargs="+", default=[], metavar="FILE", help="instead of a generated one of --nodes nodes")
    for flag, default, meaning in (
        ("--nodes", 4000, "the size of the generated mesh"),
        ("--hidden", 32, "the model's width"),
        ("--layers", 4, "its number of blocks"),
        ("--steps", 100, "the total, which includes the checkpoint's steps"),
        ("--save-every", 10, "steps between checkpoints"),
        ("--timeout", 120, "seconds to wait for a silent rank"),
    ):
        add(flag, type=positive_integer, default=default, metavar="N", help=f"{meaning}; default: {default}")
    add("--learning-rate", type=positive_number, metavar="RATE", help=f"default: the checkpoint's, or {LEARNING_RATE}")
    add("--shares", type=float, nargs="+", metavar="SHARE", help="each rank's share of the nodes; default: equal")
    add("--low-memory", action="store_true", help="run the blocks again in the backward pass")
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    add("--device", choices=["cpu", "cuda", *gpus], help="default: cuda when present, which gives each rank a GPU")

    own = parser.add_argument_group("your own fields")
    add = own.add_argument
    add("--targets", nargs="+", default=[], metavar="NAME", help="the fields to learn; default: the built-in flow")
    add("--inputs", nargs="+", default=[], metavar="NAME", help="fields that the model is given, besides the geometry")
    add("--prediction", type=path, metavar="FILE.vtu", help="a new file, for the prediction on the tested mesh")
    add = own.add_mutually_exclusive_group().add_argument
    add("--held-out", type=path, metavar="FILE", help="test on it, never train on it; default: the last of several")
    add("--train-on-all", action="store_true", help="train on every mesh, and test on the last")
    return parser


def check_flags(options: argparse.Namespace, ranks: int) -> None:
    if options.shares and len(options.shares) != ranks:
        raise ValueError(f"--shares needs a number for each of the {ranks} ranks, got {len(options.shares)}")
    if options.targets and not options.mesh:
        raise ValueError("--targets needs --mesh: the files that hold those fields")
    if not options.targets:
        for flag, given in {
            "--mesh with several files": len(options.mesh) > 1,
            "--inputs": options.inputs,
            "--held-out": options.held_out,
            "--prediction": options.prediction,
        }.items():
            if given:
                raise ValueError(f"{flag} needs --targets: the fields to learn")
    if options.held_out and all(same_file(file, options.held_out) for file in options.mesh):
        raise ValueError(f"--held-out {options.held_out} leaves no mesh to train on")

    check_output(options.checkpoint, files_to_read(options))
    if options.prediction:
        check_output(options.prediction, [*files_to_read(options), options.checkpoint])


def files_to_read(options: argparse.Namespace) -> list[Path]:
    """The meshes, with the held-out one last and only once, though `--mesh *.vtu` may name it too."""
    if not options.held_out:
        return options.mesh
    return [*(file for file in options.mesh if not same_file(file, options.held_out)), options.held_out]
