import contextlib
import re
from pathlib import Path

import pytest
import torch

from gpulab.commands import bench
from gpulab.commands.cli import main
from gpulab.commands.lab import copy_workbook
from gpulab.workbook import recorded
from gpulab.workbook.measure.results import Results


@pytest.mark.parametrize("terminal", [".", "notebooks"])
def test_bench_saves_where_the_lessons_look(tmp_path, monkeypatch, terminal):
    copy_workbook(tmp_path)
    before = len(recorded("layer_norm", tmp_path / "data/results"))
    monkeypatch.chdir(tmp_path / terminal)
    small = ["--only", "1,000 x 128, float32", "--repeats", "1"]
    assert main(["bench", "layer_norm", *small, "--output", "data/results/mine.json"]) == 0
    monkeypatch.chdir(tmp_path / "notebooks")
    assert len(recorded("layer_norm")) == before + 1


def test_other_outputs_are_saved_where_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert bench.place_of_result(Path("data/results/mine.json")) == Path("data/results/mine.json")
    copy_workbook(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert bench.place_of_result(Path("mine.json")) == Path("mine.json")


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """Stands in for them and for the benchmarks. Gives each run's device, the current GPU then, and its file."""
    current, runs = [0], []

    @contextlib.contextmanager
    def make_current(device):
        current.append(device.index)
        yield
        current.pop()

    def run_benchmarks(names, device, output, **options):
        runs.append((str(device), current[-1], output.name))
        return Results("", {}, {"layer_norm": []})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "run_benchmarks", run_benchmarks)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", make_current)
    return runs


@pytest.mark.parametrize(
    "flags, device, current, label",
    [
        ("", "cuda:0", 0, "cuda"),
        ("--device cuda", "cuda:0", 0, "cuda"),
        ("--device cuda:1", "cuda:1", 1, "cuda1"),
        ("--device cpu", "cpu", 0, "cpu"),
    ],
)
def test_the_named_gpu_is_used_and_is_the_current_one(two_gpus, flags, device, current, label):
    assert main(["bench", "layer_norm", *flags.split()]) == 0
    [(*used, file)] = two_gpus
    assert used == [device, current] and re.fullmatch(rf"gpulab-layer_norm-{label}-\d+-\d+\.json", file)


@pytest.mark.parametrize("name", ["cuda:2", "cuda:256"])  # torch keeps the number in 8 bits
def test_a_gpu_that_is_not_there_is_refused(two_gpus, capsys, monkeypatch, name):
    assert main(["bench", "all", "--device", name]) == 1
    assert f"--device {name}, but the last GPU that torch finds is cuda:1" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "all", "--device", name]) == 1 and "no CUDA device" in capsys.readouterr().err
    assert not two_gpus and not list(Path().iterdir())
