"""`gpulab lab`: add what is missing, update what the reader has not changed, and never replace or delete an edit."""

import importlib
import os
import subprocess
import sys
import sysconfig
import textwrap
from collections.abc import Sequence
from pathlib import Path

from gpulab.bundle import BUNDLE, START
from gpulab.saving import checksum, create_file, writing

RECORD = ".gpulab-checksums"  # a line for every version of every file that gpulab has brought to the folder
RELEASED = Path(__file__).with_name("released.sha256")  # how every record starts, since a folder may have none


def is_checkout(folder: Path) -> bool:
    return (folder / "gpulab/bundle.py").is_file()


def bundled_files() -> list[Path]:
    files = [path for name in ("notebooks", "docs", "data") for path in (BUNDLE / name).rglob("*") if path.is_file()]
    names = sorted(path.relative_to(BUNDLE) for path in files)
    return [name for name in names if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)]


def record_line(folder: Path, name: Path) -> bytes:
    return f"{checksum(folder / name)}  {name.as_posix()}\n".encode()


def extend_record(path: Path, names: list[Path]) -> bytes:
    """It only grows, and before anything is copied, so neither an interruption nor a second command loses a line."""
    record = path.read_bytes() if path.exists() else b""
    if new_lines := b"".join(line for name in names if (line := record_line(BUNDLE, name)) not in record):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(new_lines)
    return record + new_lines


def copy_workbook(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The names that were added, those that were updated, and those that differ but were kept."""
    added, updated, kept = [], [], []
    names = bundled_files()
    # A checkout's own lessons may hold the reader's answers, so their copies are never taken for unchanged.
    record = RELEASED.read_bytes() + extend_record(folder / RECORD, [] if is_checkout(BUNDLE) else names)
    for name in names:
        source, target = BUNDLE / name, folder / name
        if not os.path.lexists(target) and create_file(target, source.read_bytes()):
            added.append(name)
        elif checksum(target) == checksum(source):
            continue
        elif target.is_symlink() or record_line(folder, name) not in record:
            kept.append(name)
        else:
            with writing(target) as draft:
                draft.write_bytes(source.read_bytes())
            updated.append(name)
    return added, updated, kept


def open_jupyterlab(folder: Path, flags: Sequence[str]) -> int:
    importlib.import_module("jupyterlab")
    # Its terminals inherit both: they start in the workbook, and find the `gpulab` command.
    os.chdir(folder)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={Path.cwd()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{START.as_posix()}")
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


def run(folder: Path, no_open: bool, jupyter_flags: Sequence[str] = ()) -> int:
    if not is_checkout(folder):  # a checkout's files are git's to manage
        added, updated, kept = copy_workbook(folder)
        print(f"The workbook is in {folder} (files added: {len(added)}, updated: {len(updated)}).")
        if kept:
            print("These differ from this version's, and were kept since they may hold your work:")
            print(textwrap.indent(textwrap.fill(", ".join(map(str, kept)), 110, break_on_hyphens=False), "  "))
            print("For a fresh copy of one, rename it and run this again. For all of them: gpulab lab NEW_FOLDER")
            print("A lesson from an older version may no longer run. If so, paste your answers into a fresh copy.")
    print(f"Start with {folder / START}.")
    return 0 if no_open else open_jupyterlab(folder, jupyter_flags)
