"""What `train_parts` and lesson 6 train on, the checkpoints, and predictions from them."""

from gpulab.workbook.training.prediction import predict

__all__ = ["predict"]
