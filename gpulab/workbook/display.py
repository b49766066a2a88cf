"""Only for readers' copies of release 0.1.0's lessons. The listings themselves are made in `show/source.py`."""

from typing import Any

from gpulab.workbook.show.source import show_source as show_current_source

RENAMED_LINES: dict[str | None, str] = {"overflowed = True": "bound, truncated ="}


def show_source(function: Any, first: str = "def ", last: str | None = None) -> None:
    show_current_source(function, first, RENAMED_LINES.get(last, last))
