"""The exercises' checkers, a file for each lesson. Importing a file registers its exercises."""

from gpulab.workbook.lessons.exercises import (  # noqa: F401
    ball_query,
    first_kernels,
    fusion,
    layer_norm,
    meshgraphnet,
    neighbor_list,
    scaling_out,
    thirty_two_threads,
    tiles,
    your_own_model,
    your_own_op,
)
