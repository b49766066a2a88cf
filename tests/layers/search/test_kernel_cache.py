"""A kernel cache that cannot be used is named, with the remedy."""

import errno
import shutil

import pytest
import warp as wp

from gpulab.layers.search.compiling import compiling
from tests.helpers import run_python

ATTEMPTS = """
import torch
from gpulab import neighbor_list
from gpulab.lockstep import run_kernel
from tests.layers.search.test_kernel_cache import fill

for attempt in (lambda: neighbor_list(torch.eye(3), 2), lambda: run_kernel(fill, 1, torch.zeros(1))):
    try:
        attempt()
        print("works")
    except RuntimeError as error:
        print(error)
"""


@wp.kernel
def fill(values: wp.array[float]):
    values[wp.tid()] = 1.0


def attempt_with(cache):
    """What a search and a reader's own kernel have to say."""
    lines = run_python(ATTEMPTS, WARP_CACHE_PATH=str(cache)).splitlines()
    return [line for line in lines if line.startswith(("works", "Warp's"))]


@pytest.fixture(scope="module")
def sound_cache(tmp_path_factory):
    assert attempt_with(cache := tmp_path_factory.mktemp("cache")) == ["works"] * 2
    return cache


@pytest.mark.slow
def test_a_file_in_place_of_the_folder(tmp_path):
    (cache := tmp_path / "cache").touch()
    search, own_kernel = attempt_with(cache)
    for message in (search, own_kernel):
        assert str(cache) in message and "Set WARP_CACHE_PATH to a folder that you can write to" in message


@pytest.mark.parametrize("first_line", ["wb.start()", "wb.lockstep().__enter__()"])
def test_a_lessons_first_line_says_so_too(tmp_path, first_line):
    (cache := tmp_path / "cache").touch()
    code = f"import gpulab.workbook as wb\ntry: {first_line}\nexcept RuntimeError as error: print(error)"
    assert "Set WARP_CACHE_PATH" in run_python(code, WARP_CACHE_PATH=str(cache))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.o", "*.meta"])
def test_files_that_were_cut_short(sound_cache, tmp_path, pattern):
    cache = shutil.copytree(sound_cache, tmp_path / "cache")
    for file in cache.rglob(pattern):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    search, own_kernel = attempt_with(cache)
    for message in (search, own_kernel):
        assert str(cache) in message and "Delete that folder, or set WARP_CACHE_PATH" in message


def test_a_read_only_cache_and_a_full_disk():
    wp.init()
    denied = PermissionError(errno.EACCES, "Permission denied", f"{wp.config.kernel_cache_dir}/wp_module")
    for error in (denied, OSError(errno.ENOSPC, "No space left on device")):
        with pytest.raises(RuntimeError, match=f"WARP_CACHE_PATH.*{error.strerror}"), compiling():
            raise error


@pytest.mark.parametrize(
    "error",
    [
        OSError("could not get source code"),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "/elsewhere/kernels.py"),
        RuntimeError("Failed to load the shared library 'warp.so'"),
        Exception("CPU kernel build failed with error code 1"),
        ValueError("Invalid device identifier: cuda:7"),
    ],
    ids=str,
)
def test_other_errors_are_left_as_they_are(error):
    with pytest.raises(type(error)) as caught, compiling():
        raise error
    assert caught.value is error
