"""Which exercises the reader has solved. The checkers add a line for each to a file in the workbook's folder."""

import json
import re
from pathlib import Path

from gpulab.bundle import BUNDLE, workbook_around
from gpulab.lockstep.tables import Table
from gpulab.workbook.measure.report import note

CHECK = re.compile(r"""^check_(?:exercise\(|ranking\(["'])(\w+)""", re.MULTILINE)


def record_path() -> Path:
    return (workbook_around() or Path.cwd()) / ".gpulab-solved"


def solved() -> set[str]:
    path = record_path()
    return set(path.read_text("utf-8-sig", "replace").split()) if path.exists() else set()


def record_solved(name: str) -> None:
    """It only appends, so two lessons that are open at once lose nothing."""
    try:
        if name not in solved():
            with record_path().open("a", encoding="utf-8") as file:
                file.write(f"\n{name}")
    except OSError as error:  # the answer is right all the same
        note(f"wb.progress() will not know of this, since it could not be saved: {error}")


def exercises_of(lesson: Path) -> list[str]:
    cells = json.loads(lesson.read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return list(dict.fromkeys(name for source in sources for name in CHECK.findall(source)))


def progress() -> Table:
    """A table of the lessons, with the exercises that you have solved in each, and those that are left."""
    done, rows = solved(), []
    for lesson in sorted((BUNDLE / "notebooks").glob("[0-9][0-9]_*.ipynb")):
        if names := exercises_of(lesson):
            finished, left = [name for name in names if name in done], [name for name in names if name not in done]
            rows.append([lesson.stem, f"{len(finished)} of {len(names)}", ", ".join(finished), ", ".join(left)])
    caption = f"To start over, delete {record_path().name} in the workbook's folder."
    return Table(["lesson", "progress", "solved", "left"], rows, caption)
