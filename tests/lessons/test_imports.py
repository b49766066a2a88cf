from tests.helpers import run_python


def test_the_checker_leaves_triton_unimported():
    """Lessons import it before `wb.start`, and Triton reads TRITON_INTERPRET when it is first imported."""
    assert run_python("import sys, gpulab.workbook.exercises; print('triton' in sys.modules)") == "False\n"
