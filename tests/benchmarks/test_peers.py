import sys

import pytest

from gpulab.benchmarks.peers import import_physicsnemo
from tests.helpers import run_python
from tests.peers.view import FOLDER

SEARCH_WITHOUT_TIMM = """
import sys
import torch
from gpulab.benchmarks.ball_query import with_physicsnemo

sys.path.append(sys.argv[1])
points = torch.tensor([[5.0, 0, 0], [0, 0, 0]])
search = with_physicsnemo(points, points[1:], 1.0, 1)
assert callable(search), search
assert search().tolist() == [[1]]
assert not [name for name in sys.modules if name.startswith("timm")]
"""


def test_physicsnemo_searches_without_timm_and_no_stand_in_stays():
    if not FOLDER.exists():
        pytest.skip("needs the peers that `make test` installs")
    run_python(SEARCH_WITHOUT_TIMM, FOLDER)


def test_a_stand_in_says_what_is_missing_and_goes_when_the_import_fails(tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    (tmp_path / "vision_model.py").write_text("from timm.layers import RmsNorm; RmsNorm(8)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="needs timm"):
        import_physicsnemo("vision_model")
    assert not [name for name in sys.modules if name.startswith("timm")]
