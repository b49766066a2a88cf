import matplotlib.pyplot as plt
import pytest
import torch
import warp as wp

from gpulab import ball_query
from gpulab.workbook import breakdown, plot_bars, plot_breakdowns, plot_relative
from gpulab.workbook.measure.profiling import labelled_warp_launches
from gpulab.workbook.measure.timing import Measurement, Timings
from gpulab.workbook.session import run_kernel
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
    assert sum(bar.get_width() for bar in bars) == pytest.approx(200 if result.device else 100)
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


def test_groups_and_phases(device):
    layer, x = torch.nn.Linear(8, 8, device=device), rand(4, 8, device=device)
    result = breakdown(lambda: layer(x).sin().sum().backward(), device, groups={"products": "mm$"}, phases=True)
    assert {"products, forward", "products, backward", "the rest, backward"} <= result.host.keys()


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
    assert [text.get_text().strip() for text in plot_bars(timings, "base").texts] == [
        "1.00",
        "1.00",
        "0.50",
        "out of memory",
    ]
    plt.close("all")
