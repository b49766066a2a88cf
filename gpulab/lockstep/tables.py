"""Tables, for a notebook and for a terminal."""

import abc
import html
from collections.abc import Iterable, Sequence
from typing import Any


class Table:
    """Rows of text: HTML in a notebook, and aligned columns elsewhere."""

    def __init__(self, header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> None:
        self.header, self.caption = [str(title) for title in header], caption
        self.rows = [[str(value) for value in row] for row in rows]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<table>")  # what a notebook stores beside the HTML, which must be the same on every machine

    def __repr__(self) -> str:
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
