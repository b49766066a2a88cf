import torch

from tests.helpers import run_python

IMPORTS_OF_RELEASE_0_1_0 = """
from gpulab.workbook import published, structures, train_parts
from gpulab.workbook.display import show_source
from gpulab.workbook.exercises import check_exercise
from gpulab.workbook.flow import around_unit_cylinder, cylinder_flow
from gpulab.workbook.geometry import ahmed_body, cylinder_mesh, grid_around
from gpulab.workbook.partition import assign_owners, with_halo
from gpulab.workbook.plots import log_axes, show_recorded
from gpulab.workbook.session import run_kernel
from gpulab.workbook.structures import benchmark_molecules
import gpulab.workbook.geometry
assert gpulab.workbook.geometry.cylinder_mesh is cylinder_mesh
"""


def test_the_released_lessons_find_what_they_import_from_the_workbook():
    names = "import gpulab.workbook as wb; print(wb.show.__name__, wb.lockstep.__name__, wb.run_kernel is run_kernel)"
    assert run_python(IMPORTS_OF_RELEASE_0_1_0 + names).split() == ["show", "lockstep", "True"]


def test_the_released_ball_query_lesson_can_draw_and_list_the_tree(capsys):
    from gpulab.layers.ball_kernels import find_in_balls
    from gpulab.layers.tree import build_tree
    from gpulab.workbook.display import show_source

    assert sorted(build_tree(torch.rand(100, 3), None).order.tolist()) == list(range(100))
    show_source(find_in_balls, "walk = start_walk", "overflowed = True")
    assert "sift_down" in capsys.readouterr().out
