"""Where the lessons import their checker from."""

from gpulab.workbook.lessons.exercises.check import check_exercise

__all__ = ["check_exercise"]
