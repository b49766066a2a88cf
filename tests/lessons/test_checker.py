"""What the checker does for every exercise. Each lesson's own file tests its solutions and slips."""

import pytest
import torch

from gpulab.workbook.exercises import check_exercise
from tests.lessons.answers import run_cell, solution


def named(name, function):
    function.__name__ = name
    return function


def with_items(indices, counts):
    for cloud in range(counts.shape[0]):
        for query in range(counts.shape[1]):
            indices[cloud, query, counts[cloud, query].item() :] = -1
    return indices


def with_a_mask(indices, counts):
    indices[torch.arange(indices.shape[2], device=indices.device) >= counts[..., None]] = -1
    return indices


def slot_by_slot(indices, counts):
    return torch.stack([indices[..., k].where(counts > k, -1) for k in range(indices.shape[2])], -1)


def with_lists(indices, counts):
    return counts.tolist()


@pytest.mark.parametrize(
    "answer, words",
    [
        (with_items, "item"),
        (with_a_mask, "boolean indexing"),
        (slot_by_slot, "Python loop"),
        (with_lists, "tolist"),
        (lambda indices, counts: counts.to("cpu"), "to the host"),
        (lambda indices, counts: counts.unique_consecutive(), "wait"),
    ],
)
def test_a_loop_or_a_wait_breaks_the_rule(answer, words):
    with pytest.raises(AssertionError, match=f"breaks a rule.*{words}"):
        check_exercise(named("from_zero_padded", answer))


def in_torch(points, queries, radius):
    return ((queries[:, None] - points).square().sum(2) <= radius**2).sum(1)


def in_numpy(points, queries, radius):
    return (((queries.numpy()[:, None] - points.numpy()) ** 2).sum(2) <= radius**2).sum(1)


@pytest.mark.parametrize("answer, words", [(in_torch, "the kernel does the work"), (in_numpy, "numpy")])
def test_right_values_without_a_kernel_do_not_pass(answer, words):
    with pytest.raises(AssertionError, match=f"breaks a rule.*{words}"):
        check_exercise(named("count_in_balls", answer))


def test_a_failure_shows_the_smallest_input_whole():
    with pytest.raises(AssertionError) as failure:
        check_exercise(named("from_zero_padded", lambda indices, counts: torch.full_like(indices, 7)))
    assert "counts = [[" in str(failure.value) and "result = [[[7, 7]]]" in str(failure.value)
    assert "expected = [[[" in str(failure.value) and "slip" not in str(failure.value)


def test_a_result_that_was_never_written_is_told_apart():
    with pytest.raises(AssertionError, match="nothing wrote"):
        check_exercise(named("from_zero_padded", lambda indices, counts: torch.empty_like(indices)))


def test_an_overrun_comes_with_its_input(tmp_path, cuda_compiler):
    with pytest.raises(IndexError, match="out of bounds") as failure:
        run_cell(tmp_path, solution("potential_forward").replace("atoms.shape[0]", "atoms.shape[0] + 1"))
    assert "The smallest input that fails:\n    probes = [[" in failure.value.__notes__[-1]


def test_a_librarys_not_implemented_is_no_stub(capsys):
    def stub(indices, counts):
        raise NotImplementedError

    check_exercise(named("from_zero_padded", stub))
    assert "not solved yet" in capsys.readouterr().out
    with pytest.raises(NotImplementedError):
        check_exercise(named("from_zero_padded", lambda indices, counts: torch.nn.Module()(indices)))


def test_an_unknown_name_and_a_missing_return_are_explained():
    with pytest.raises(ValueError, match="keep its name"):
        check_exercise(named("mine", lambda: None))
    with pytest.raises(AssertionError, match="returns nothing"):
        check_exercise(named("from_zero_padded", lambda indices, counts: None))


ONE_THREAD = """
@wp.kernel
def alone(ends: wp.array[int], owners: wp.array[int]):
    atom = wp.tid()
    for slot in range(owners.shape[0]):
        while ends[atom] <= slot:
            atom += 1
        owners[slot] = atom

def pair_owners(ends, total):
    owners = ends.new_empty(total)
    run_kernel(alone, 1, ends, owners)
    return owners

check_exercise(pair_owners)
"""


def test_one_thread_that_does_everything_misses_the_budget(tmp_path, cuda_compiler):
    with pytest.raises(AssertionError, match="store requests for every 32 values: 32"):
        run_cell(tmp_path, ONE_THREAD)


SPREAD = """
@wp.kernel
def smooth_signal(signal: wp.array[float], out: wp.array[float]):
    n = signal.shape[0]
    if wp.tid() == 0:
        for i in range(n):
            out[i] = (signal[wp.max(i - 1, 0)] + signal[i] + signal[wp.min(i + 1, n - 1)]) / 3.0

check_exercise(smooth_signal)
"""


def test_work_that_is_not_shared_out_fails_where_no_budget_is_stated(tmp_path, cuda_compiler):
    with pytest.raises(AssertionError, match="(?s)right values.*warps at work"):
        run_cell(tmp_path, SPREAD)


@pytest.mark.parametrize("sneak", ["ends.clone().cumsum(0)", "ends.new_zeros(len(ends)).copy_(ends)[1:].sum()"])
def test_a_copy_of_the_data_is_no_constant(tmp_path, cuda_compiler, sneak):
    with pytest.raises(AssertionError, match="the kernel does the work"):
        run_cell(tmp_path, ONE_THREAD.replace("    run_kernel(", f"    {sneak}\n    run_kernel("))


def test_a_stated_dtype_is_checked(tmp_path):
    with pytest.raises(AssertionError, match="right values, but as torch.float64"):
        run_cell(tmp_path, ONE_THREAD.replace("return owners", "return owners.double()"))


def test_a_product_in_place_is_counted(capsys):
    def first_node_layer(x, wind, batch, weight):
        for_x, for_wind = weight.split([x.shape[1], wind.shape[1]], 1)
        return (wind @ for_wind.T)[batch].addmm_(x, for_x.T)

    check_exercise(first_node_layer)
    assert "correct" in capsys.readouterr().out


def test_a_tensor_made_without_a_device_gets_a_warning():
    def from_zero_padded(indices, counts):
        slots = torch.arange(indices.shape[2]).to(indices.device)
        return indices.masked_fill(slots >= counts[..., None], -1)

    with pytest.warns(UserWarning, match="torch.arange without `device=`") as caught:
        check_exercise(from_zero_padded)
    assert len(caught) == 1
