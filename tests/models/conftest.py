import pytest
import torch

from gpulab.models import message_passing
from gpulab.models.message_passing import ONE_PIECE
from gpulab.workbook.measure.machine import gpu_required


@pytest.fixture(params=["dgl", "pyg", "fused"])
def backend(request, device, monkeypatch):
    monkeypatch.setattr(message_passing, "PIECE_VALUES", {"cpu": 8 * 32, "cuda": ONE_PIECE, "low_memory": 8 * 32})
    try:
        message_passing.GRAPHS[request.param](torch.tensor([[0], [1]], device=device), 20, 8)
    except RuntimeError as error:
        (pytest.fail if gpu_required() else pytest.skip)(str(error))
    return request.param
