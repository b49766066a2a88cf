import matplotlib.pyplot as plt
import pytest
import torch
import warp as wp
from matplotlib.colors import to_hex

from gpulab import ball_query
from gpulab.workbook import breakdown, plot_bars, plot_breakdowns, plot_relative, run_kernel, show
from gpulab.workbook.measure.profiling import Breakdown, labelled_warp_launches
from gpulab.workbook.measure.timing import Measurement, Timings
from tests.helpers import rand


@wp.kernel
def double_it(values: wp.array[float]):
    values[wp.tid()] = 2.0 * values[wp.tid()]


def test_waits_copies_and_warp_launches_stand_apart(device):
    points = rand(500, 3, device=device)

    def step():
        run_kernel(double_it, 3, points[0].clone())
        ball_query(points, points, 0.1, 4).counts.sum().item()

    result = breakdown(step, device)
    assert {"warp::double_it", "warp::find_nearest", "host waits", "copies"} <= result.host.keys()
    assert result.reads_back == 1 and bool(result.device) == (device.type == "cuda")
    assert sum(float(row[3][:-1]) for row in result.table(3).rows if row[0] == "host") == pytest.approx(100, abs=0.4)
    bars = plot_breakdowns({"$step": result}, 3).patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(
        1e3 * sum([*result.host.values(), *result.device.values()])
    )
    plt.close()


def test_a_warp_launch_has_the_scope_of_an_op_which_a_gpu_kernel_needs_for_its_name(device):
    points = rand(50, 3, device=device)
    with torch.profiler.profile() as profile, labelled_warp_launches():
        run_kernel(double_it, 3, points[0].clone())
        ball_query(points, points, 0.1, 4)
    of_an_op = next(event.scope for event in profile.events() if event.name == "aten::clone")
    assert {event.scope for event in profile.events() if event.name.startswith("warp::")} == {of_an_op}
    if device.type == "cuda":
        assert "warp::find_nearest" in breakdown(lambda: ball_query(points, points, 0.1, 4), device).device


@pytest.mark.parametrize("op", [torch.bincount, torch.unique, torch.unique_consecutive, lambda x: x.unique(dim=0)])
def test_an_op_whose_size_depends_on_the_values_is_one_wait(op):
    assert breakdown(lambda: op(torch.tensor([1, 1, 3]))).reads_back == 1


def test_groups_and_phases(device):
    layer, x = torch.nn.Linear(8, 8, device=device), rand(4, 8, device=device)
    result = breakdown(lambda: layer(x).sin().sum().backward(), device, groups={"products": "mm$"}, phases=True)
    assert {"products, forward", "products, backward", "the rest, backward"} <= result.host.keys()


def test_a_share_holds_both_phases_and_a_misspelt_group_is_an_error():
    result = Breakdown({"matmul, backward": 6, "matmul, forward": 2, "copies": 2}, {}, 0, "", ("matmul", "norm"))
    groups = ["matmul", "matmul, forward", "copies", "norm", "norm, backward", "host waits", "the rest"]
    assert [result.share(group) for group in groups] == [0.8, 0.2, 0.2, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="no group 'matmull'. It has.*'matmul'"):
        result.share("matmull")
    for group in ("aten::mm, forward", "mm", "the rest"):
        with pytest.raises(ValueError, match="no group"):
            Breakdown({"aten::mm": 1}, {}, 0, "").share(group)


def test_the_hosts_waits_have_a_share_beside_a_gpu():
    result = Breakdown({"host waits": 3, "aten::mm": 1}, {"aten::mm": 3}, 1, "")
    assert (result.share("host waits"), result.share("aten::mm")) == (0.75, 1)


def test_a_group_that_names_a_copy_or_a_wait_gets_it():
    x = torch.ones(8, 8)
    result = breakdown(lambda: x.clone()[0, 0].item(), groups={"clones": "aten::clone", "reads": "aten::item"})
    assert result.host.keys() & {"clones", "reads", "copies", "host waits"} == {"clones", "reads"}


def test_plots_show_ratios_and_what_is_missing():
    rows = [
        ("base", 1, [2.0], "ok"),
        ("new", 1, [1.0], "ok"),
        ("base", 2, [8.0], "ok"),
        ("new", 2, [], "out of memory"),
    ]
    timings = Timings(
        [Measurement(name, str(size), size, seconds, status=status) for name, size, seconds, status in rows], ""
    )
    line = plot_relative(timings, "base", "size").lines[1]
    assert line.get_ydata()[0] == 0.5 and "out of memory" in line.get_label()
    assert [bar.get_height() for bar in plot_bars(timings, "base").patches] == [1, 1, 0.5]
    plt.close("all")


def test_what_did_not_run_is_named_in_the_caption_and_takes_no_room(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    rows = [Measurement("base", size, 0, [2.0]) for size in "12"]
    rows += [Measurement("absent", size, status="not available") for size in "12"]
    rows += [Measurement("hungry", "1", 0, [1.0]), Measurement("hungry", "2", status="out of memory")]
    axes = plot_bars(Timings(rows, ""), "base")
    show("Measured.")
    assert axes.get_legend_handles_labels()[1] == ["base", "hungry"]
    caption = " ".join(axes.figure.get_supxlabel().split())
    assert caption == "Measured. Not drawn (not available): absent. Not drawn (out of memory): hungry at 2."
    plt.close("all")


def test_a_contender_keeps_its_color_in_other_company():
    def timings_of(*names):
        return Timings([Measurement(name, "1", 1, [1.0]) for name in names], "")

    bars = plot_bars(timings_of("one", "two", "three"), "one").patches
    lines = plot_relative(timings_of("three", "four", "one"), "one", "size").lines
    colors = [to_hex(bar.get_facecolor()) for bar in bars] + [to_hex(line.get_color()) for line in lines]
    assert (colors[0], colors[2]) == (colors[5], colors[3]) and len(set(colors[:3])) == len(set(colors[3:])) == 3
    plt.close("all")


def test_a_breakdown_keeps_the_median_call(monkeypatch):
    calls = iter(Breakdown({"op": seconds}, {}, 0, "") for seconds in (9, 1, 3))
    monkeypatch.setattr("gpulab.workbook.measure.profiling.profile_once", lambda *_: next(calls))
    assert breakdown(lambda: None, repeats=3).host == {"op": 3}
