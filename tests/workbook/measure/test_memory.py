import errno
import mmap

import numpy as np
import pytest
import torch
import warp as wp

from gpulab import ball_query, workbook
from gpulab.workbook import compare, peak_memory
from tests.helpers import run_python

# Each holds 100 MB for a moment. Python's keep the interpreter's lock from the first byte to the last.
HUNDRED_MB = {
    "a list": lambda: len([0] * 12_500_000),
    "bytes": lambda: len(b"x" * 10**8),
    "NumPy": lambda: len(np.ones(12_500_000)),
    "NumPy's objects": lambda: len(np.empty(12_500_000, object)),
}


@pytest.mark.parametrize("has_a_mark", [True, False])
@pytest.mark.parametrize("name", HUNDRED_MB)
def test_the_peak_holds_memory_that_is_freed_before_the_call_ends(monkeypatch, tmp_path, name, has_a_mark):
    if not has_a_mark:  # as on macOS
        monkeypatch.setattr(workbook.measure.peak, "CLEAR_REFS", tmp_path / "no/such/file")
    assert peak_memory(HUNDRED_MB[name]) == pytest.approx(1e8, rel=0.1)
    assert peak_memory(int) < 5e6


def test_a_sandbox_that_ignores_the_reset_does_not_hide_a_peak_under_an_earlier_one(monkeypatch, tmp_path):
    monkeypatch.setattr(workbook.measure.peak, "CLEAR_REFS", tmp_path / "ignored")
    HUNDRED_MB["bytes"]()
    assert peak_memory(HUNDRED_MB["a list"]) == pytest.approx(1e8, rel=0.1)


def test_a_measurement_inside_another_hides_nothing():
    if not workbook.measure.peak.reset_high_water_mark():
        pytest.skip("it needs Linux's high-water mark")
    assert peak_memory(lambda: (HUNDRED_MB["a list"](), peak_memory(int))) == pytest.approx(1e8, rel=0.1)


def test_a_budget_counts_pythons_memory():
    assert compare({"a list": HUNDRED_MB["a list"]}, repeats=1, memory_budget=5e7)["a list"].status == "out of memory"
    assert compare({"a list": HUNDRED_MB["a list"]}, repeats=1, memory_budget=1.5e8)["a list"].status == "ok"


def test_a_budget_holds_on_a_gpu(cuda):
    contenders = {size: lambda size=size: torch.ones(size, device=cuda) for size in (10**6, 10**7)}
    timings = compare(contenders, cuda, repeats=1, memory_budget=2e7)
    assert [m.status for m in timings.measurements] == ["ok", "out of memory"]


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to allocate a port"),
        RuntimeError("Failed to allocate memory during graph capture because memory pools are not enabled"),
        KeyError("out of memory"),
        IndexError("the slot is out of memory bounds"),
        FileNotFoundError(errno.ENOENT, "No such file", "CUDA out of memory.txt"),
    ],
)
def test_an_error_that_only_sounds_like_a_lack_of_memory_is_raised(error):
    with pytest.raises(type(error)):
        compare({"a": raising(error)})


def test_each_librarys_own_refusal_is_out_of_memory():
    points = torch.rand(100_000, 3)
    contenders = {
        "Python": lambda: bytearray(2**60),
        "NumPy": lambda: np.empty(2**59),
        "torch": lambda: torch.empty(2**59),
        "Warp": lambda: wp.empty((2**29, 2**29), device="cpu"),
        "gpulab": lambda: ball_query(points, points, 0.1, 2**24),
        "the system": raising(OSError(errno.ENOMEM, "Cannot allocate memory")),
        "the driver": raising(RuntimeError("CUDA error: out of memory")),
    }
    statuses = {m.name: m.status for m in compare(contenders).measurements}
    assert statuses == dict.fromkeys(contenders, "out of memory")


AFTER_A_REFUSAL = """
import numpy as np
from gpulab.workbook import compare, peak_memory

np.ones(4_000_000)  # once 32 MB are freed, glibc keeps twice that for reuse
assert compare({"huge": lambda: bytearray(2**60)})["huge"].status == "out of memory"
for size, count in (2 * 10**7, 1), (2 * 10**7, 5), (10**6, 50):
    for call in 1, 2:  # the second finds the pages that the first has freed
        peak = peak_memory(lambda: [np.ones(size, np.uint8) for _ in range(count)])
        assert peak > 0.9 * size * count, (size, count, call, peak)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["8 MB", "the largest"])
def test_the_peak_is_right_after_something_has_run_out_of_memory(stack):
    """A process that starts with `ulimit -s unlimited`, as on many clusters, has its heaps in another order."""
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (8_000_000 if stack == "8 MB" else hard, hard))
    try:
        run_python(AFTER_A_REFUSAL)
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))


def test_pages_of_files_that_linux_takes_back_meanwhile_hide_nothing(tmp_path):
    if not workbook.measure.peak.reset_high_water_mark():
        pytest.skip("it needs Linux's high-water mark")
    (tmp_path / "library").write_bytes(bytes(7 * 10**7))
    with open(tmp_path / "library") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        pages.find(b"x")  # reads them all
        peak = peak_memory(lambda: (pages.madvise(mmap.MADV_DONTNEED), HUNDRED_MB["bytes"]()))
    assert peak == pytest.approx(1e8, rel=0.1)
