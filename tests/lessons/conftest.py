import pytest


@pytest.fixture(autouse=True)
def own_progress(monkeypatch, tmp_path_factory):
    """The tests solve every exercise, which must not count as the reader's work."""
    path = tmp_path_factory.mktemp("progress") / ".gpulab-solved"
    monkeypatch.setattr("gpulab.workbook.lessons.progress.record_path", lambda: path)
