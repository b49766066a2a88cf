from tests.helpers import ROOT
from tests.recipes.page import SECTIONS


def test_every_section_is_run_by_a_test():
    tests = "".join(file.read_text() for file in (ROOT / "tests/recipes").glob("test_*.py"))
    assert SECTIONS and [title for title in SECTIONS if f'recipe("{title}"' not in tests] == []
