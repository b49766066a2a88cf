"""Output that differs from run to run. It is shown as HTML, which nbval is told not to compare."""

import abc
import contextlib
import html
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class Table:
    """Rows of text: HTML in a notebook, aligned columns from `str`."""

    def __init__(self, header: Sequence[str], rows: Iterable[Sequence[Any]], caption: str = "") -> None:
        self.header, self.caption = [str(title) for title in header], caption
        self.rows = [[str(value) for value in row] for row in rows]

    def __repr__(self) -> str:
        return "<table>"  # the same on every machine

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, self.caption]).rstrip()

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        table = f'<table style="margin-left:0"><thead>{row("th", self.header)}</thead><tbody>{body}</tbody></table>'
        return f'<div class="mathjax_ignore">{table}<small>{html.escape(self.caption)}</small></div>'


class ShownAsTable(abc.ABC):
    """A result that prints, and shows in a notebook, as its `table()`."""

    @abc.abstractmethod
    def table(self) -> Table: ...

    def __str__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def notebook_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def note(text: str) -> None:
    """Show a line that holds a time, a size or a device name. `print` is for what must never change."""
    if (shell := notebook_shell()) is None:
        print(text)
    else:
        page = f'<p class="mathjax_ignore">{html.escape(text)}</p>'
        shell.display_pub.publish({"text/plain": "<note>", "text/html": page})


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_seconds(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{format_number(value)} {unit}"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """Hide what C libraries write straight to the process's stderr."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
