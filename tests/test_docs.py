import re

import pytest

import gpulab
import gpulab.models
import gpulab.workbook
from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md", "docs/api.md"])
def test_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})


def test_the_reference_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [
        name for module in (gpulab, gpulab.models, gpulab.workbook) for name in module.__all__ if f"`{name}" not in page
    ] == []
