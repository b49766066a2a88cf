"""Listings of the package's own code, which cannot go stale as a copy in a lesson would."""

import inspect
import textwrap
from typing import Any

# JupyterLab would break a long line at any letter. The colors are fixed, so that they suit a dark theme too.
STYLE = "white-space:pre; overflow-x:auto; margin:0; padding:8px; font-size:12px; color:black; background-color:#f8f8f8"


def find_line(lines: list[str], text: str, start: int = 0) -> int:
    for number in range(start, len(lines)):
        if text in lines[number]:
            return number
    raise ValueError(f"the function has no line with {text!r} in it, from its line {start + 1} on")


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def end_of_statement(lines: list[str], start: int) -> int:
    """The last line of the statement that starts at `start`, with its body and its closing bracket."""
    end = start
    for number in range(start + 1, len(lines)):
        text = lines[number].strip()
        if not text:
            continue
        if indent_of(lines[number]) <= indent_of(lines[start]) and text[0] not in ")]}":
            break
        end = number
    return end


def excerpt(function: Any, first: str, last: str | None) -> str:
    lines = inspect.getsource(getattr(function, "func", getattr(function, "fn", function))).splitlines()
    start = find_line(lines, first)
    end = len(lines) - 1 if last is None else end_of_statement(lines, find_line(lines, last, start))
    return textwrap.dedent("\n".join(lines[start : end + 1]))


def show_source(function: Any, first: str = "def ", last: str | None = None) -> None:
    """Show a function of the package as it is now, from the line that holds `first` to the end of the statement
    that holds `last`."""
    from IPython.display import display
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    code = excerpt(function, first, last)
    colored = highlight(code, PythonLexer(), HtmlFormatter(nowrap=True, noclasses=True))
    display({"text/plain": code, "text/html": f'<pre style="{STYLE}">{colored}</pre>'}, raw=True)
