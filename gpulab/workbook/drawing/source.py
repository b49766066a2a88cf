"""Listings of the package's own code, which cannot go stale as a copy in a lesson would."""

import ast
import inspect
import textwrap
from types import ModuleType
from typing import Any

# JupyterLab would break a long line at any letter. The colors are fixed, so that they suit a dark theme too.
STYLE = "white-space:pre; overflow-x:auto; margin:0; padding:8px; font-size:12px; color:black; background-color:#f8f8f8"


def find_line(lines: list[str], text: str, start: int = 0) -> int:
    for number in range(start, len(lines)):
        if text in lines[number]:
            return number
    raise ValueError(f"the function has no line with {text!r} in it, from its line {start + 1} on")


def excerpt(function: Any, first: str, last: str | None) -> str:
    source = textwrap.dedent(inspect.getsource(getattr(function, "func", function)))  # as a Warp function keeps it
    lines = source.splitlines()
    start, end = find_line(lines, first), None
    if last is not None:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
        line = find_line(lines, last, start) + 1
        end = max((node for node in statements if node.lineno <= line), key=lambda node: node.lineno).end_lineno
    return textwrap.dedent("\n".join(lines[start:end]))


def as_html(code: str) -> str:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    colored = highlight(code, PythonLexer(), HtmlFormatter(nowrap=True, noclasses=True))
    return f'<pre style="{STYLE}">{colored}</pre>'


def show_source(function: Any, first: str = "def ", last: str | None = None) -> None:
    """Show a function of the package as it is now, from the line that holds `first` to the end of the statement
    that holds `last`."""
    from IPython.display import display

    code = excerpt(function, first, last)
    display({"text/plain": code, "text/html": as_html(code)}, raw=True)


def show_module(module: ModuleType) -> None:
    """Show a whole file of the package, folded."""
    from IPython.display import HTML, display

    listing = as_html(inspect.getsource(module))
    display(HTML(f"<details><summary>The source of {module.__name__}</summary>{listing}</details>"))
