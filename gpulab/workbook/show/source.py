"""Listings of the package's own code, which cannot go stale as a copy in a lesson would."""

import inspect
import textwrap
from typing import Any


def show_source(function: Any, first: str = "def ", last: str | None = None) -> None:
    """Show a function of the package as it is now, from the line that holds `first` to the one that holds `last`."""
    from IPython.display import Markdown, display

    lines = inspect.getsource(getattr(function, "func", getattr(function, "fn", function))).splitlines()
    start = next(number for number, line in enumerate(lines) if first in line)
    stop = len(lines) if last is None else next(n for n in range(start, len(lines)) if last in lines[n]) + 1
    display(Markdown("```python\n" + textwrap.dedent("\n".join(lines[start:stop])) + "\n```"))
