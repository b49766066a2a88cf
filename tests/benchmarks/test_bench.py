import json
from functools import partial

import matplotlib.pyplot as plt
import pytest
import torch

from gpulab.benchmarks import ball_query, layer_norm, meshgraphnet, meshgraphnet_counts, neighbor_list
from gpulab.benchmarks.gpu_work import gpu_work_table
from gpulab.benchmarks.peers import if_available
from gpulab.benchmarks.runner import Workload
from gpulab.commands.cli import main
from gpulab.workbook import load_results, recorded
from gpulab.workbook.data.structures import bundled_structure
from gpulab.workbook.drawing import plots
from gpulab.workbook.measure.timing import Measurement, Timings
from tests.engine_on_cpu import needs_kernels
from tests.helpers import ROOT

VERSION_1 = {
    "format": "gpulab-benchmark",
    "version": 1,
    "date": "2026-12-25",
    "machine": {"hardware": "a CPU", "device": "cpu", "host": "a CPU", "versions": {"torch": "2.13.0"}},
    "benchmarks": {
        "ball_query": [
            {
                "name": "a",
                "workload": "w",
                "size": 5,
                "seconds": [1.0, 3.0],
                "peak_bytes": 7,
                "status": "ok",
                "reason": "",
            }
        ]
    },
}


@pytest.mark.parametrize(
    "name, only",
    [("ball_query", "wide"), ("neighbor_list", "x 64"), ("layer_norm", "1,000 x"), ("meshgraphnet", "nodes")],
)
@pytest.mark.slow
def test_each_benchmark_runs(tmp_path, monkeypatch, capsys, device, name, only):
    small, car = meshgraphnet.cylinder_mesh(50), ball_query.car
    monkeypatch.setattr(meshgraphnet, "cylinder_mesh", lambda nodes: small)
    monkeypatch.setattr(meshgraphnet, "MeshGraphNet", partial(meshgraphnet.MeshGraphNet, layers=1))
    monkeypatch.setattr(meshgraphnet, "why_not_compiled", lambda device: "lesson 6 runs it")
    monkeypatch.setattr(ball_query, "car", lambda every, radius, cap: car(63 * every, radius, cap))
    output = tmp_path / "out.json"
    assert (
        main(["bench", name, "--only", only, "--repeats", "1", "--device", device.type, "--output", str(output)]) == 0
    )
    results = load_results(output)
    ran = [m.name for m in results.benchmarks[name] if m.status == "ok"]
    assert (
        any(ours in contender for contender in ran for ours in ("gpulab", "fused"))
        and ran[0] in capsys.readouterr().out
    )
    assert device.type == "cuda" or not any("Transformer Engine" in contender for contender in ran)
    assert results.machine["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert main(["bench", name, "--output", str(output)]) == 1 and load_results(output) == results


@pytest.mark.slow
def test_counted_work_is_printed_and_saved_beside_the_peers(cuda_compiler, tmp_path, monkeypatch, capsys):
    uniform, water = ball_query.uniform, bundled_structure("tip3p")
    water = water._replace(numbers=water.numbers[:300], positions=water.positions[:300])
    monkeypatch.setattr(ball_query, "uniform", lambda size: uniform(64))
    monkeypatch.setattr(ball_query, "small_car", lambda: uniform(32))
    monkeypatch.setattr(neighbor_list, "protein_in_water", lambda: ("water", water))
    monkeypatch.setattr(ball_query, "with_physicsnemo", lambda *problem: "it is not installed")
    monkeypatch.setattr(layer_norm, "counted_workloads", list)
    monkeypatch.setattr(meshgraphnet_counts, "count_bars", list)
    assert main(["bench", "all", "--only", "counted", "--output", str(tmp_path / "out.json")]) == 0
    results, printed = load_results(tmp_path / "out.json"), capsys.readouterr().out
    ours = [work for work in results.counted if work.name == "gpulab"]
    assert len(ours) == 11 and all(work.status == "ok" for work in ours) and not results.benchmarks
    assert "Counted GPU work" in printed and "not available: it is not installed" in printed
    (protein,) = (work for work in ours if work.size == 2489)
    assert f"{protein.counts['instructions'] / protein.size:,.0f}" in printed
    assert protein.counts["store_sectors"] > 80_000 * 44 / 32  # at least its pairs' bytes


@needs_kernels
@pytest.mark.slow
def test_layer_norms_passes_are_counted_apart_and_predicted_at_full_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(layer_norm, "COUNTED_ROWS", 256)
    assert main(["bench", "layer_norm", "--only", "counted", "--output", str(tmp_path / "out.json")]) == 0
    counted, printed = load_results(tmp_path / "out.json").counted, capsys.readouterr().out
    assert len(counted) == 10 and printed.count("Transformer Engine's kernels, counted") == 4
    assert printed.count("predicted for 1,200,000 on an H100") == 10
    for work in counted:
        backward, row_bytes = "backward" in work.workload, 128 * (4 if "float32" in work.workload else 2)
        assert work.counts["launches"] == (2 if backward and "Engine" in work.name else 1)
        assert work.counts["store_sectors"] >= 256 * row_bytes / 32
        at_the_memorys_speed = 1_200_000 * row_bytes * (3 if backward else 2) / 3350e9
        assert work.predicted["seconds"] >= at_the_memorys_speed
        assert backward or work.predicted["seconds"] < 3 * at_the_memorys_speed  # on so few rows, partial sums weigh


@needs_kernels
@pytest.mark.slow
def test_without_the_wheel_the_other_layer_norms_are_still_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(layer_norm, "COUNTED_ROWS", 256)
    monkeypatch.setattr("gpulab.lockstep.engine.layer_norm.obstacle", lambda dtype: "no wheel")
    assert main(["bench", "layer_norm", "--only", "backward, float32", "--output", str(tmp_path / "out.json")]) == 0
    theirs, *ours = load_results(tmp_path / "out.json").counted
    assert theirs.status == "not available" and "no wheel" in theirs.reason
    assert [work.status for work in ours] == ["ok", "ok"]


def test_counts_that_lack_the_later_fields_still_open(tmp_path):
    counts = {"launches": 4, "instructions": 50, "lane_instructions": 800, "load_sectors": 10, "store_sectors": 5}
    work = {"name": "a", "workload": "counted, w", "size": 5, "counts": counts, "status": "ok", "reason": ""}
    (tmp_path / "old.json").write_text(json.dumps(VERSION_1 | {"counted": [work]}))
    assert gpu_work_table(load_results(tmp_path / "old.json").counted).rows == [["w", "a", "10", "3", "50%", "4", ""]]


def test_all_goes_on_past_failures_and_saves_as_it_goes(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def only(module, build):
        monkeypatch.setattr(module, "workloads", lambda device, full: [Workload("w", 1, build, 1)])

    only(ball_query, lambda: 1 / 0)
    only(neighbor_list, lambda: {"absent": if_available(__import__)("no_such_peer"), "broken": lambda: 1 / 0})
    only(layer_norm, lambda: {"fine": int})
    only(meshgraphnet, interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(["bench", "all", "--output", str(tmp_path / "out.json")])
    saved = load_results(tmp_path / "out.json").benchmarks
    assert [m.status for rows in saved.values() for m in rows] == ["failed", "not available", "failed", "ok"]


def test_version_1_and_every_recorded_file_open(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(VERSION_1))
    (timings,) = recorded("ball_query", tmp_path)
    assert (timings["a"].median, timings["a"].peak_bytes, timings.hardware) == (2, 7, "a CPU (2026-12-25)")
    files = list((ROOT / "data/results").glob("*.json"))
    assert files and all(results.benchmarks or results.counted for results in map(load_results, files))


@pytest.mark.parametrize(
    "text, message",
    [
        (json.dumps(VERSION_1)[:90], "damaged"),
        (json.dumps(VERSION_1).replace("[1.0, 3.0]", "[true]"), "impossible"),
        (json.dumps(VERSION_1).replace('"peak_bytes": 7', '"peak_bytes": Infinity'), "impossible"),
        pytest.param("[" * 10**5, "damaged", id="nested"),
        ("[]", "not written by"),
        (json.dumps(VERSION_1).replace("[1.0, 3.0]", '"fast"'), "damaged"),
        (json.dumps(VERSION_1).replace('"seconds"', '"s"'), "'seconds' is missing"),
        (json.dumps(VERSION_1 | {"version": 2}), "version 2.*upgrade gpulab"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, capsys, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        load_results(tmp_path / "bad.json")
    assert recorded("ball_query", tmp_path) == [] and "bad.json" in capsys.readouterr().out


def test_a_file_without_the_baseline_is_drawn_against_what_ran(monkeypatch):
    rows = [Measurement("DGL", "w", status="not available"), Measurement("PyG", "w", seconds=[4.0])]
    rows.append(Measurement("fused", "w", seconds=[1.0]))
    monkeypatch.setattr(plots, "recorded", lambda benchmark: [Timings(rows, "a GPU")])
    monkeypatch.setattr(plots, "show", lambda caption: None)
    plots.show_recorded("meshgraphnet", "DGL")
    dots, names = plt.gca().get_legend_handles_labels()
    assert names == ["PyG", "fused"] and [list(line.get_ydata()) for line in dots] == [[1], [0.25]]
    assert "PyG" in plt.gca().get_ylabel() and not plt.gca().containers  # which would hold bars
    plt.close()
