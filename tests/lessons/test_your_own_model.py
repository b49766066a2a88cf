import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell, solution

ERRORS = "torch.where(known, predicted - measured, 0)"
SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("depth_error", "known.sum().clamp(min=1)", "known.numel()", "number of all pixels"),
    ("depth_error", ".clamp(min=1)", "", "a count of zero"),
    ("depth_error", ".clamp(min=1)", ".add(1)", "is wrong"),
    ("depth_error", "known.sum().clamp(min=1)", "max(known.sum(), 1)", "wait"),
    ("depth_error", ERRORS, "known * (predicted - measured)", "zero times infinity"),
    ("depth_error", ERRORS, "predicted - measured.where(known, 0)", "a depth of zero"),
    ("depth_error", ERRORS, "(predicted - measured)[known]", "boolean indexing"),
    ("depth_error", ERRORS, "predicted.sub_(measured).masked_fill(~known, 0)", "changes its input"),
    ("depth_error", "measured.isfinite()", "measured < 1000", "is wrong"),
    ("depth_error", "errors.square()", "(predicted - measured).square().where(known, 0)", "gradient holds NaN"),
    ("depth_error", "errors.square()", "errors.detach().square()", "no gradient"),
    ("depth_error", "errors.square()", "(errors * errors.detach())", "in its gradient"),
    ("from_zero_padded", "slots >= counts[..., None]", "indices == 0", "Point 0"),
    ("from_zero_padded", "slots >= counts", "slots > counts", "One slot too many"),
    ("from_zero_padded", "counts[..., None]", "counts.view(indices.shape[1], indices.shape[0], 1)", "must match"),
    ("from_zero_padded", "counts[..., None]", "counts.T[..., None]", "must match"),
    ("from_zero_padded", "indices.shape[-1]", "indices.shape[1] + 1", "must match"),
    ("from_zero_padded", "masked_fill(", "masked_fill_(", "changes its input"),
    ("from_zero_padded", "indices.masked_fill", "indices.float().masked_fill", "torch.float32"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


@pytest.mark.parametrize(
    "errors", ["predicted - measured.where(known, predicted)", "known * (predicted - measured.nan_to_num(posinf=0))"]
)
def test_another_way_to_drop_the_missing_pixels_passes(tmp_path, capsys, errors):
    run_cell(tmp_path, solution("depth_error").replace(ERRORS, errors))
    assert "depth_error: correct" in capsys.readouterr().out
