"""The files that ship beside the code: in a wheel under `bundled/`, in a checkout at its top."""

import shutil
from pathlib import Path

PACKAGE = Path(__file__).parent
BUNDLE = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent


def copy_workbook(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the lessons, docs and recorded results. Returns the files copied, and those kept because they differ."""
    copied, kept = [], []
    for source in sorted(path for name in ("notebooks", "docs", "data") for path in (BUNDLE / name).rglob("*")):
        relative = source.relative_to(BUNDLE)
        if source.is_dir() or any(part.startswith(".") or part == "__pycache__" for part in relative.parts):
            continue
        target = folder / relative
        if not (target.exists() or target.is_symlink()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            copied.append(target)
        elif not target.is_file() or target.read_bytes() != source.read_bytes():
            kept.append(target)
    return copied, kept
