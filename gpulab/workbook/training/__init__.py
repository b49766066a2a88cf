"""What `train_parts` trains on, the checkpoints, and predictions from them."""

from gpulab.workbook.training.prediction import predict

__all__ = ["predict"]
