"""Where the lessons import their checkers from."""

from gpulab.workbook.lessons.exercises.check import check_exercise
from gpulab.workbook.lessons.exercises.ranking import check_ranking

__all__ = ["check_exercise", "check_ranking"]
