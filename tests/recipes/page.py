"""Runs the code of docs/migrating.md."""

import re
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))
SHORT = {"from gpulab import neighbor_list": "from gpulab.short.neighbor_list import neighbor_list"}
with_each_file = pytest.mark.parametrize("file", [{}, SHORT], ids=["package", "short file"])  # as `changes`


def recipe(title, changes=None):
    """What one section defines, run on its own. `changes` maps text to its replacement, to show why it is needed."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", SECTIONS[title], re.DOTALL))
    assert code
    for old, new in (changes or {}).items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    names = {"__name__": "pasted"}
    exec(compile(code, f"<{title}>", "exec"), names)
    return SimpleNamespace(**names)


def error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()
