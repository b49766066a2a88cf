"""The files that ship beside the code: in a wheel under `bundled/`, in a checkout at its top."""

from pathlib import Path

PACKAGE = Path(__file__).parent
BUNDLE = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
START = Path("notebooks/00_start_here.ipynb")


def workbook_around() -> Path | None:
    """The workbook that the current folder lies in, if any."""
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / START).exists()), None)
