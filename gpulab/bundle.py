"""The files that ship beside the code: in a wheel under `bundled/`, in a checkout at its top."""

import dataclasses
import os
from pathlib import Path

from gpulab.saving import checksum, create_file, writing

PACKAGE = Path(__file__).parent
BUNDLE = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
OLD_CHECKSUMS = PACKAGE / "release-0.1.0.sha256"  # from `sha256sum`, over every file that that release copied
START = Path("notebooks/00_start_here.ipynb")
SECOND_START = Path("notebooks/00_start_here_v0.2.ipynb")  # used when the reader has changed 0.1.0's start lesson


@dataclasses.dataclass
class Copy:
    """What `copy_workbook` did. Paths are relative to the folder."""

    start: Path = START  # the lesson to open
    added: list[Path] = dataclasses.field(default_factory=list)
    updated: list[Path] = dataclasses.field(default_factory=list)
    edited: list[Path] = dataclasses.field(default_factory=list)
    old_edited: list[Path] = dataclasses.field(default_factory=list)
    old_unchanged: list[Path] = dataclasses.field(default_factory=list)  # under names that are no longer in use


def bundled_files() -> list[Path]:
    files = [path for name in ("notebooks", "docs", "data") for path in (BUNDLE / name).rglob("*") if path.is_file()]
    names = sorted(path.relative_to(BUNDLE) for path in files)
    return [name for name in names if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)]


def old_checksums() -> dict[Path, str]:
    rows = [line.split() for line in OLD_CHECKSUMS.read_text().splitlines()]
    return {Path(name): digest for digest, name in rows}


def copy_if_absent(source: Path, target: Path) -> bool:
    return not os.path.lexists(target) and create_file(target, source.read_bytes())


def has_old_start(folder: Path) -> bool:
    """An edited file has no known checksum, but 0.1.0's start lesson links to a lesson that has been renamed."""
    if (folder / SECOND_START).exists():
        return True
    return (folder / START).is_file() and b"(01_ball_query.ipynb)" in (folder / START).read_bytes()


def copy_workbook(folder: Path) -> Copy:
    """Copy the lessons, docs and recorded results. Nothing is deleted, and only a file that is exactly as
    release 0.1.0 made it is replaced."""
    done = Copy()
    if (folder / "gpulab/bundle.py").is_file():  # a checkout, whose files are git's to manage
        return done
    names, old = bundled_files(), old_checksums()
    is_old_folder = not any((folder / name).exists() for name in names if name not in old)

    for name in names:
        source, target = BUNDLE / name, folder / name
        if copy_if_absent(source, target):
            done.added.append(name)
        elif checksum(target) == checksum(source):
            continue
        elif name in old and not target.is_symlink() and checksum(target) == old[name]:
            with writing(target) as draft:
                draft.write_bytes(source.read_bytes())
            done.updated.append(name)
        elif name in old and (is_old_folder or (name == START and has_old_start(folder))):
            done.old_edited.append(name)
        else:
            done.edited.append(name)

    for name in old:
        if name not in names and (folder / name).is_file():
            group = done.old_unchanged if checksum(folder / name) == old[name] else done.old_edited
            group.append(name)

    if START in done.old_edited:
        done.start = SECOND_START
        if copy_if_absent(BUNDLE / START, folder / SECOND_START):
            done.added.append(SECOND_START)
    return done


def place_of_result(output: Path) -> Path:
    """Anywhere inside a workbook, `data/results/NAME` means the folder that its lessons read. JupyterLab's launcher
    opens a terminal in `notebooks/`, where that path would otherwise lead to a new folder."""
    if output.parent != Path("data/results"):
        return output
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / START).exists() or (folder / SECOND_START).exists():
            return folder / output
    return output
