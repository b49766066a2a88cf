"""Each way to count a step agrees with a count by hand, or with another way. The recorded counts are today's."""

import dataclasses

import pytest

from gpulab.benchmarks import meshgraphnet_counts as counts
from gpulab.benchmarks.meshgraphnet import BARS
from gpulab.benchmarks.meshgraphnet_counts import StepCount, count_step, recorded_counts
from gpulab.commands.cli import main
from gpulab.workbook import load_results
from tests.helpers import ROOT

NODES, EDGES = 200_000, 1_200_000
ROW, PRODUCT = 128 * 2, 2 * 128 * 128  # a row's bytes, and the operations to multiply it by a square weight
STALE = "record them again with `gpulab bench meshgraphnet --only counted`"
RECORDED = recorded_counts(ROOT / "data/results/counted-meshgraphnet.json")


def products_by_hand(rows_a_block, layers):
    """The encoders and the decoder have two square layers each. The backward pass has two products for each one."""
    return 3 * PRODUCT * (layers * rows_a_block + 2 * (EDGES + 2 * NODES))


def test_products_and_kept_bytes_by_hand():
    count = count_step(BARS["PyG + torch's kernel, half output"], layers=2)
    assert count.operations == pytest.approx(products_by_hand(5 * EDGES + 4 * NODES, 2), rel=0.01)
    block = (3 + 3) * EDGES + (2 + 3) * NODES  # each MLP's input, and the result of each of its layers
    assert count.bytes_kept == pytest.approx(ROW * (2 * block + 3 * EDGES + 6 * NODES), rel=0.02)


def test_the_recorded_products_by_hand():
    assert list(RECORDED) == list(BARS)
    for name, bar in BARS.items():
        rows = 5 * EDGES + 4 * NODES if bar.backend in ("dgl", "pyg") else 3 * EDGES + 6 * NODES
        again = 15 * rows * PRODUCT if bar.backend == "triton" else 0
        assert RECORDED[name].operations == pytest.approx(products_by_hand(rows, 15) + again, rel=0.01), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "PyG, torch.compile"])
def test_the_recorded_counts_are_todays(name):
    count = dataclasses.asdict(count_step(BARS[name]))
    assert count == pytest.approx(dataclasses.asdict(RECORDED[name]), rel=0.02), STALE


def test_the_line_gives_the_direct_count_of_a_torch_back_end(cuda_compiler, monkeypatch):
    monkeypatch.setattr(counts, "SMALL_NODES", (8, 12))
    direct = count_step(BARS["fused"], layers=4)
    assert dataclasses.asdict(counts.extended("fused", NODES, 4)) == pytest.approx(dataclasses.asdict(direct))


@pytest.mark.slow
def test_the_line_of_the_triton_kernels_holds_at_a_third_size(cuda_compiler, monkeypatch):
    """The recorded line went through 128 and 256 nodes. The one through 128 and 192 must end at the same counts."""
    pytest.importorskip("triton")
    monkeypatch.setattr(counts, "SMALL_NODES", (128, 192))  # the fewest that are several of today's tiles
    count = count_step(BARS["triton"])
    assert dataclasses.asdict(count) == pytest.approx(dataclasses.asdict(RECORDED["triton"]), rel=0.01), STALE
    assert count.bytes_moved <= 150e9 and count.bytes_kept <= 10e9  # what the kernels were designed to stay under


def test_the_command_saves_each_count_under_what_was_counted(tmp_path, monkeypatch, capsys):
    def count_step(bar):
        if bar.compiled:
            raise RuntimeError("broken") if bar.backend == "pyg" else ImportError("absent")
        return StepCount(335 * 10**9, 989 * 10**12 if bar.kernel else 1, 10**9)

    monkeypatch.setattr(counts, "count_step", count_step)
    assert main(["bench", "meshgraphnet", "--only", "counted", "--output", str(tmp_path / "out.json")]) == 1
    rows = {work.name: work for work in load_results(tmp_path / "out.json").counted}
    assert not any("Transformer Engine" in name for name in rows) and "100 ms" in capsys.readouterr().out
    assert [rows[f"{name}, torch.compile"].status for name in ("PyG", "fused")] == ["failed", "not available"]
    assert rows["DGL + nn.LayerNorm"].predicted.items() >= {"seconds": 0.1, "limit": "main memory"}.items()
    assert rows["fused"].predicted.items() >= {"seconds": 1, "limit": "tensor cores"}.items()
    by_bar = recorded_counts(tmp_path / "out.json")
    assert by_bar["DGL + Transformer Engine"].operations > 1 and "PyG, torch.compile" not in by_bar
