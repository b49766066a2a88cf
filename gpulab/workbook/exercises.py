"""Where the lessons import their checker from."""

from gpulab.workbook.lessons.exercises import check_exercise

__all__ = ["check_exercise"]
