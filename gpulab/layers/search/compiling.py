"""How the kernels are compiled, and what to say when Warp's cache of them is at fault."""

import contextlib
import errno
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import warp as wp

KERNEL_OPTIONS = {
    "enable_backward": False,
    "fuse_fp": False,  # without fused multiply-adds, a distance rounds alike in every kernel and on every device
    "max_unroll": 4,  # unroll loops over 3 axes, but leave those over 16 lanes for LLVM to vectorize
    "cpu_compiler_flags": "-march=native -fno-slp-vectorize -mllvm=-unroll-full-max-count=4"
    " -mllvm=-inline-threshold=9000 -mllvm=-inline-cold-callsite-threshold=3000",
}
LOAD_FAILURE = "Failed to load (CPU|CUDA) module"  # Warp raises a plain Exception
compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit half a compilation
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


def cache_error(error: Exception) -> RuntimeError | None:
    """The error to raise instead, if this one comes from Warp's cache of compiled kernels. Warp's own do not say so."""
    if wp.config.kernel_cache_dir is None:
        return None
    folder = Path(wp.config.kernel_cache_dir)
    if isinstance(error, OSError):
        path = Path(str(error.filename))
        on_its_path = path.is_relative_to(folder) or folder.is_relative_to(path)
        if not on_its_path and error.errno != errno.ENOSPC:  # a full disk names no file
            return None
        fault, remedy = "cannot be used", "Set WARP_CACHE_PATH to a folder that you can write to"
    elif isinstance(error, (json.JSONDecodeError, UnicodeDecodeError)) or re.match(LOAD_FAILURE, str(error)):
        fault, remedy = "may be damaged", "Delete that folder, or set WARP_CACHE_PATH to a new one"
    else:
        return None
    return RuntimeError(f"Warp's kernel cache in {folder} {fault}. {remedy}, and restart Python. Warp said: {error}")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time, quietly, and without the static pointer to tiles that CPU threads would fight over."""
    with compile_lock:
        settings = wp.config.log_level, wp.config.enable_tiles_in_stack_memory
        wp.config.log_level, wp.config.enable_tiles_in_stack_memory = wp.LOG_WARNING, None
        try:
            wp.init()
            yield
        except Exception as error:
            if explained := cache_error(error):
                raise explained from error
            raise
        finally:
            wp.config.log_level, wp.config.enable_tiles_in_stack_memory = settings


def per_precision(define: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that defines kernels for one dtype, so that it runs once for each."""
    return functools.cache(compiling()(define))
