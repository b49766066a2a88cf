import copy
import dataclasses
import itertools
import random
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from gpulab import ball_query
from gpulab import workbook as wb
from gpulab.workbook.measure.op_groups import DEFAULT_GROUPS
from gpulab.workbook.measure.profiling import first_match
from gpulab.workbook.measure.rewinding import rewinding
from gpulab.workbook.measure.same_results import check_same_results
from tests.helpers import run_python


@pytest.fixture(autouse=True)
def no_window(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)


def check(before, after, tolerance=None):
    """The first half of `before_and_after`, which spares the timing and the figure."""
    with rewinding() as start:
        return check_same_results(before, after, start, tolerance)


@dataclasses.dataclass
class Output:
    logits: object


def nested(x, last=1.0):
    parts = {"array": x.cpu().numpy() * 2, "frozen": None, "mode": "train", "sparse": x.cpu().to_sparse()}
    return x.sum().item(), [x > 0, x.max(0)], parts, Output(last * x)


def test_every_part_of_a_nested_result_is_compared(device):
    x = torch.tensor([1.0, -2.0], device=device)
    assert check(lambda: nested(x), lambda: nested(x)).difference == 0
    with pytest.raises(AssertionError, match=r"result\[3\].logits differs by 0.25 times its largest value.* 0.0001"):
        check(lambda: nested(x), lambda: nested(x, 1.25))


@pytest.mark.parametrize(
    "before, after, words",
    [
        ((1.0, 2.0), (1.0,), r"only before has \['result\[1\]'\]"),
        ({"a": 1.0}, {"b": 1.0}, r"only after \[\"result\['b'\]"),
        (1.0, None, "numbers before, and None after"),
        ((1.0, "sum"), (1.0, "mean"), "'sum' before, and 'mean' after"),
        (torch.ones(3), torch.ones(3, 1), r"shape \(3,\) before, and \(3, 1\) after"),
        (1.0, float("nan"), "NaN after"),
        (1.0, float("inf"), "differs by inf"),
        ((1.0, 0.0), (1.0, 1e-3), "differs by inf"),
        (torch.tensor([10**6]), torch.tensor([10**6 + 1]), "must be equal"),
        ((1e6, 1.0), (1e6, 1.5), r"result\[1\] differs by 0.5"),
        ((1.0, 1.0), (1.2, 1.7), r"result\[1\] differs by 0.7"),
        ((1.0, 1e-9), (1.0, -1e-9), "zero but for rounding"),
    ],
)
def test_a_difference_is_named(before, after, words):
    with pytest.raises(AssertionError, match=words):
        check(lambda: before, lambda: after, tolerance=0.1)


@pytest.mark.parametrize("result", [None, (), {"loss": None}, "done", torch.empty(0), torch.zeros(3), 0])
def test_nothing_to_compare_is_refused(result):
    with pytest.raises(ValueError, match="could not fail"):
        check(lambda: result, lambda: result)


def test_nan_is_refused_and_infinity_is_not():
    with pytest.raises(ValueError, match=r"before's result\[1\] holds NaN"):
        check(lambda: (1.0, np.nan), lambda: (1.0, np.nan))
    assert check(lambda: np.array([1, -np.inf]), lambda: np.array([1, -np.inf])).difference == 0


@pytest.mark.parametrize(
    "before, options, error, words",
    [
        (torch.ones(1), {}, TypeError, "before must be a function"),
        (object, {}, TypeError, "cannot be compared"),
        (lambda: 1.0, {"tolerance": np.nan}, ValueError, "tolerance"),
        (lambda: 1.0, {"repeats": 1}, ValueError, "repeats"),
        (lambda: 1.0, {"device": "meta"}, ValueError, "devices"),
    ],
)
def test_a_bad_argument_is_named(before, options, error, words):
    with pytest.raises(error, match=words):
        wb.before_and_after(before, lambda: 1.0, **options)


def test_a_buffer_that_the_second_call_overwrites_is_copied_first(device):
    weight = torch.ones(3, dtype=torch.float64, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)

    def gradient(factor):
        weight.grad.zero_()
        (factor * weight).sum().backward()
        return weight.grad

    assert check(partial(gradient, 2), partial(gradient, 2)).difference == 0
    with pytest.raises(AssertionError, match="differs by 0.5"):
        check(partial(gradient, 2), partial(gradient, 3))
    with pytest.raises(ValueError, match="very tensor"):  # a step that has lost its backward pass
        check(partial(gradient, 2), lambda: weight.grad.detach())


def test_one_array_from_both_is_refused():
    array = np.ones(3)
    with pytest.raises(ValueError, match="very tensor"):
        check(lambda: array, lambda: array)


def test_gradients_that_pile_up_are_not_blamed_on_the_change():
    weight = torch.ones(3, requires_grad=True)

    def step():
        weight.sum().backward()
        return weight.grad

    with pytest.raises(ValueError, match="two calls of before.*zero the gradients"):
        check(step, step)


def test_both_draw_the_same_numbers_and_the_generators_are_put_back(device):
    def draw():
        return nn.functional.dropout(torch.ones(99, device=device)), torch.rand(2), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(1)
        np.random.seed(2)
        random.seed(3)

    seed()
    undisturbed = draw()
    seed()
    assert wb.before_and_after(draw, draw, device, repeats=5).agreement.difference == 0
    with pytest.raises(AssertionError):
        wb.before_and_after(draw, lambda: draw()[0], device)
    torch.testing.assert_close(draw(), undisturbed, rtol=0, atol=0)


def train(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss, model.state_dict()


def test_both_start_from_the_same_weights_and_training_goes_on_as_if_nothing_had_run(device):
    model, x = nn.Linear(4, 4, device=device), torch.randn(8, 4, device=device)
    twin = copy.deepcopy(model)
    step, undisturbed = (partial(train, each, torch.optim.Adam(each.parameters(), 0.1), x) for each in (model, twin))
    step()
    undisturbed()
    assert wb.before_and_after(step, step, device, repeats=5).breakdowns["after"].reads_back == 0
    torch.testing.assert_close(step(), undisturbed(), rtol=0, atol=0)


@pytest.mark.parametrize("scheduler_first", [False, pytest.param(True, marks=pytest.mark.filterwarnings("ignore"))])
def test_running_statistics_and_schedulers_are_put_back(device, scheduler_first):
    def training(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, milestones=[3])

        def step():
            if scheduler_first:
                scheduler.step()
            result = train(model, optimizer, x)
            if not scheduler_first:
                scheduler.step()
            return result, scheduler.get_last_lr()

        return step

    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device), torch.randn(8, 4, device=device)
    step, undisturbed = training(model), training(copy.deepcopy(model))
    for _ in range(2):  # with a fresh optimizer, and in the middle of training
        wb.before_and_after(step, step, device, repeats=5)
        for _ in range(2):
            torch.testing.assert_close(step(), undisturbed(), rtol=0, atol=0)


def test_an_optimizer_keeps_its_own_tensors(device):
    """A CUDA graph of its step would go on writing to the old ones."""
    model, x = nn.Linear(4, 4, device=device), torch.randn(8, 4, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    step = partial(train, model, optimizer, x)
    step()
    group, average = optimizer.param_groups[0], optimizer.state[model.bias]["exp_avg"]
    check(step, step)
    assert optimizer.param_groups[0] is group and optimizer.state[model.bias]["exp_avg"] is average


def test_buffers_that_are_replaced_or_resized_are_put_back_after_an_error():
    module = nn.Module()
    module.table, module.seen, module.length = nn.Buffer(torch.ones(1)), nn.Buffer(torch.ones(1)), 1
    with pytest.raises(KeyboardInterrupt), rewinding():
        module.table, module.length = torch.zeros(5), 5
        module.seen.resize_(3).zero_()
        raise KeyboardInterrupt
    assert module.table.tolist() == module.seen.tolist() == [1] and module.length == 1


def test_modules_that_take_no_part_are_left_alone():
    waiting = nn.BatchNorm1d(2).eval()
    loss = waiting(torch.ones(3, 2)).sum()
    odd = [nn.BatchNorm1d(2, device="meta"), nn.LazyBatchNorm1d(), nn.Module.__new__(nn.Linear), nn.Module()]
    odd[-1].wide, odd[-1].sparse = nn.Buffer(torch.ones(1).expand(3)), nn.Buffer(torch.eye(2).to_sparse())
    check(lambda: 1.0, lambda: 1.0)
    loss.backward()


def test_a_compiled_batch_norm_is_put_back_and_not_compiled_again():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)), torch.randn(8, 4)
    compiled, state = torch.compile(model, backend=backend, fullgraph=True), copy.deepcopy(model.state_dict())
    wb.before_and_after(partial(model, x), partial(compiled, x), repeats=5)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    compiled(x)
    assert len(graphs) == 1


def test_two_optimizers_of_one_model_are_compared_by_their_updates(device):
    model, x = nn.Linear(4, 4, device=device), torch.randn(8, 4, device=device)

    def step_with(**options):
        return partial(train, model, torch.optim.Adam(model.parameters(), **options), x)

    check(step_with(), step_with(fused=True))
    with pytest.raises(AssertionError, match="differs by"):
        check(step_with(), step_with(lr=0.1))


def test_the_default_tolerance_follows_the_dtype(device):
    x = torch.linspace(1, 2, 50, dtype=torch.float64, device=device)
    rounding = ((x.bfloat16() - x).abs().max() / 2).item()
    assert check(x.clone, x.bfloat16).difference == pytest.approx(rounding)
    check(x.clone, x.half)
    check(x.clone, x.float)
    for hidden in (lambda: x.float().double(), lambda: x.bfloat16().float()):
        with pytest.raises(AssertionError, match="pass a larger `tolerance`"):
            check(x.clone, hidden)
        check(x.clone, hidden, tolerance=1.01 * rounding)


@pytest.mark.parametrize(
    "after, verdict, words",
    [
        ([4, 5, 5, 6, 99], "faster", "Faster: 2.00x as fast."),
        ([1, 29, 30, 31, 32], "slower", "Slower: it takes 3.00x as long."),
        ([1, 2, 3, 9.5, 9.5], "no clear difference", "No clear difference"),
    ],
)
def test_the_verdict_comes_from_the_middle_halves_of_unprofiled_times(monkeypatch, capsys, after, verdict, words):
    seconds = itertools.chain(*zip([8, 9, 10, 11, 12], after, strict=True))
    monkeypatch.setattr("gpulab.workbook.measure.timing.time_once", lambda *_: next(seconds))
    change = wb.before_and_after(lambda: 1.0, lambda: 1.0, repeats=5)
    assert change.verdict == verdict and words in capsys.readouterr().out


def test_the_call_that_is_checked_is_a_warm_one():
    """A result that was cached by mistake is right only once."""
    results = iter([1.0, 2.0])
    with pytest.raises(AssertionError, match="differs by 1 "):
        wb.before_and_after(lambda: 1.0, lambda: next(results))


def test_the_default_groups_and_the_bars(device):
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU()).to(device)
    loader, optimizer = DataLoader(torch.rand(40, 3), batch_size=40), torch.optim.SGD(model.parameters())

    def step(search, read):
        points = next(iter(loader)).to(device)
        optimizer.zero_grad()
        loss = model(points)[search(points)].sum()
        loss.backward()
        optimizer.step()
        return read(loss)

    before = partial(step, lambda points: torch.cdist(points, points).topk(4, largest=False).indices, torch.Tensor.item)
    after = partial(step, lambda points: ball_query(points, points, np.inf, 4).indices, torch.Tensor.detach)
    change = wb.before_and_after(before, after, device, repeats=5)
    groups = DEFAULT_GROUPS.keys() - {"compiled code", "Warp kernels"}
    for breakdown in change.breakdowns.values():
        assert breakdown.host.keys() & DEFAULT_GROUPS.keys() == groups
    assert change.breakdowns["before"].reads_back == 1  # the loader's seed is no wait
    (axes,) = change.figure.axes
    assert groups <= set(axes.get_legend_handles_labels()[1])
    assert {label.get_text().partition(",")[0] for label in axes.get_yticklabels()} == {"before", "after"}
    assert not plt.fignum_exists(change.figure.number)


def test_own_groups_replace_the_default_ones():
    x = torch.ones(4, 4)
    change = wb.before_and_after(lambda: (x @ x).sin(), lambda: (x @ x).sin(), groups={"waves": "sin"}, repeats=5)
    assert "waves" in change.breakdowns["after"].host and "matrix products" not in change.breakdowns["after"].host


@pytest.mark.parametrize(
    "names, group",
    [
        (["triton_per_fused_addmm_native_layer_norm_0", "## Call CompiledFxGraph abc ##"], "compiled code"),
        (["aten::addmm", "## Call CompiledFxGraph abc ##"], "matrix products"),
        (["aten::bmm", "aten::_euclidean_dist", "aten::cdist"], "search"),
        (["warp::find_nearest", "my_ball_query::ball_query"], "search"),
        (["aten::cudnn_convolution"], "matrix products"),
        (["aten::_scaled_dot_product_flash_attention"], "matrix products"),
        (["aten::cudnn_batch_norm_backward"], "norms"),
        (["warp::normalize", "KernelNorm"], "norms"),
    ],
)
def test_the_group_of_a_name_that_needs_a_gpu_or_a_compiler(names, group):
    assert first_match(names, DEFAULT_GROUPS) == group


def test_a_compiled_step_with_its_optimizer():
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    step, weight = partial(train, model, torch.optim.SGD(model.parameters(), 0.1), x), model.weight.clone()
    change = wb.before_and_after(step, torch.compile(step, backend="eager"), repeats=5)
    assert torch.equal(model.weight, weight)
    assert change.breakdowns["before"].share("compiled code") == 0
    assert change.breakdowns["after"].share("compiled code") > 0


def test_in_a_script(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = """
import torch
from gpulab import workbook as wb
x = torch.arange(9.0)
change = wb.before_and_after(lambda: x + x, lambda: 2 * x)
print(change)
change.figure.savefig("bars.png")
"""
    printed = run_python(script, cwd=tmp_path)
    assert "The results are equal." in printed and "middle half" in printed and (tmp_path / "bars.png").exists()


def small_training(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    x = torch.randn(32, 4, device=device)

    def step(optimizer, rows=x, learns=True):
        optimizer.zero_grad()
        loss = model(rows).square().mean()
        loss.backward()
        if learns:
            optimizer.step()
        return loss, [weight.grad for weight in model.parameters()]

    return model, x, step


def test_a_step_that_learns_otherwise_is_not_praised(device):
    model, _, step = small_training(device)
    before = partial(step, torch.optim.Adam(model.parameters()))
    for after in (partial(before, learns=False), partial(step, torch.optim.SGD(model.parameters(), lr=0.1))):
        with pytest.raises(AssertionError, match="results agree, but before moves the weights by"):
            check(before, after)


def test_a_bias_before_a_batch_norm_neither_blocks_a_right_change_nor_hides_a_wrong_one(device):
    model, x, step = small_training(device)
    before = partial(step, torch.optim.Adam(model.parameters()))
    assert check(before, partial(before, rows=x.flip(0))).difference < 1e-4
    with pytest.raises(AssertionError, match="same weights and batch"):
        check(before, partial(before, rows=x[:16]))


def test_a_switch_that_only_after_sets_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def with_switch(value):
        torch.backends.cudnn.benchmark = value
        return torch.ones(2)

    with pytest.raises(ValueError, match="global switches"):
        wb.before_and_after(lambda: torch.ones(2), partial(with_switch, True))
    assert wb.before_and_after(partial(with_switch, False), partial(with_switch, True)).agreement.difference == 0


def test_slips_in_the_call_are_explained():
    with pytest.raises(TypeError, match="tolerance=0.02"):
        wb.before_and_after(lambda: 1.0, lambda: 1.0, 0.02)
    with pytest.raises(ValueError, match="even zeros would pass"):
        wb.before_and_after(lambda: 1.0, lambda: 0.0, tolerance=5)
    with pytest.raises(TypeError, match="with no arguments"):
        wb.before_and_after(lambda batch: 1.0, lambda batch: 1.0)
