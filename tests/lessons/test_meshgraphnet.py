import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell, solution

SUM = "return total.index_add_(0, destination, e)"
ATOMIC = "wp.atomic_add(total, node, column, e[edge, column])"
RUNNING_SUM = """running = float(0)
    for edge in range(starts[node], starts[node + 1]):
        running += e[edge, column]
    total[node, column] = running"""

LOOP = """for edge in range(len(e)):
        total.index_add_(0, destination[edge : edge + 1], e[edge : edge + 1])
    return total"""
LOOP_WITH_ITEM = """for edge in range(len(e)):
        total[destination[edge].item()] += e[edge]
    return total"""
THREAD_PER_ROW = """if column == 0:
        for other in range(e.shape[1]):
            wp.atomic_add(total, node, other, e[edge, other])"""
SUM_IN_MEMORY = """total[node, column] = 0.0
    for edge in range(starts[node], starts[node + 1]):
        total[node, column] += e[edge, column]"""
DENSE = "return (torch.arange(nodes, device=e.device)[:, None] == destination).to(e.dtype) @ e"
FIRST_EDGE_DOES_ALL = """if edge == 0:
        for other in range(e.shape[0]):
            wp.atomic_add(total, destination[other], column, e[other, column])"""
FIRST_NODE_DOES_ALL = """if node == 0:
        for other in range(total.shape[0]):
            running = float(0)
            for edge in range(starts[other], starts[other + 1]):
                running += e[edge, column]
            total[other, column] = running"""
PLAIN_ZEROS = "return torch.zeros(nodes, e.shape[1], device=e.device).index_add_(0, destination, e)"
BY_SORTING = """in_order, order = destination.sort()
    running = torch.cat([e.new_zeros(1, e.shape[1]), e[order]]).double().cumsum(0)
    return running[torch.searchsorted(in_order, torch.arange(nodes + 1, device=e.device))].diff(dim=0)"""

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("sum_by_destination", "index_add_", "index_copy_", "only the last counts"),
    ("sum_by_destination", SUM, LOOP, "Python loop"),
    ("sum_by_destination", SUM, LOOP_WITH_ITEM, "makes the host wait"),
    ("sum_by_destination", SUM, DENSE, "table of nodes by edges"),
    ("scatter_edges", ATOMIC, "total[node, column] = total[node, column] + e[edge, column]", "race"),
    ("scatter_edges", "destination[edge]", "edge", "its own number"),
    ("scatter_edges", ATOMIC, THREAD_PER_ROW, "Counted load sectors"),
    ("scatter_edges", ATOMIC, FIRST_EDGE_DOES_ALL, "Counted warps at work"),
    ("sum_sorted_edges", RUNNING_SUM, FIRST_NODE_DOES_ALL, "Counted warps at work"),
    ("sum_sorted_edges", "+= e[edge, column]", "+= float(int(e[edge, column]))", "is wrong"),
    ("sum_sorted_edges", "starts[node + 1]", "wp.min(starts[node + 1], starts[node] + 12)", "is wrong"),
    ("sum_sorted_edges", RUNNING_SUM, SUM_IN_MEMORY, "Counted atomics"),
    ("sum_sorted_edges", "    total[node, column] = running", "        total[node, column] = running", "no edges"),
    ("sum_sorted_edges", "column] = running", "column] += running", "not cleared"),
    ("sum_sorted_edges", "starts[node + 1]", "starts[node + 1] - 1", "leaves out the last edge"),
    ("first_node_layer", "(wind @ for_wind.T)[batch]", "(wind[batch, None] * for_wind).sum(2)", "checker counts"),
    ("first_node_layer", "(wind @ for_wind.T)[batch]", "wind[batch] @ for_wind.T", "gathers, then multiplies"),
    ("first_node_layer", "[x.shape[1], wind.shape[1]]", "[2, 3]", "split_sizes"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("other", [PLAIN_ZEROS, BY_SORTING])
def test_another_right_sum_passes(tmp_path, capsys, other):
    run_cell(tmp_path, solution("sum_by_destination").replace(SUM, other))
    assert "sum_by_destination: correct" in capsys.readouterr().out


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
