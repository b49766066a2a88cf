"""Only for readers' copies of release 0.1.0's ball query lesson, which lists this kernel."""

import torch

from gpulab.layers.ball_nearest import nearest_kernel

find_in_balls = nearest_kernel(torch.float32)
