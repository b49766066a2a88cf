import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook.lessons.sizes import Sizes, sizes_for, sizes_within

T4, H100 = 15.5e9, 84e9  # free bytes


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("GPULAB_SIZES", raising=False)


def test_an_h100_gets_the_published_sizes():
    sizes = sizes_within(H100)
    assert (sizes.fig_10_nodes[-1], sizes.fig_10_blocks, sizes.norm_rows) == (200_000, 15, 1_200_000)


@pytest.mark.parametrize("free, processors", [(T4, 40), (H100, 132)])
def test_every_ladder_gives_each_processor_several_blocks(free, processors):
    sizes = sizes_within(free)
    threads = [sizes.ladder_points, 2489 * sizes.protein_copies, sizes.norm_rows, sizes.probes_per_side**2]
    assert min(threads) >= 4 * 256 * processors


@given(st.floats(5e7, 1e12), st.floats(1, 100))
def test_more_memory_never_gives_a_smaller_size(free, factor):
    for small, large in zip(sizes_within(free), sizes_within(free * factor), strict=True):
        assert small <= large and (min(small) if isinstance(small, tuple) else small) > 0


def test_a_gpus_sizes_follow_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (T4 - 9e9, H100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 9e9)
    assert sizes_for("cuda").fig_10_nodes[-1] == 49_000 and sizes_for("cpu") == Sizes()


def test_the_variable_overrides_the_device(monkeypatch):
    monkeypatch.setenv("GPULAB_SIZES", "CPU ")
    assert sizes_for("cuda") == Sizes()
    monkeypatch.setenv("GPULAB_SIZES", "80")
    assert sizes_for("cpu").fig_10_nodes[-1] == 200_000


@pytest.mark.parametrize("choice", ["large", "0", "-4", "nan", "inf", "16gb"])
def test_a_bad_override_is_named(monkeypatch, choice):
    monkeypatch.setenv("GPULAB_SIZES", choice)
    with pytest.raises(ValueError, match=f"GPULAB_SIZES must be .* got '{choice}'"):
        sizes_for("cpu")
