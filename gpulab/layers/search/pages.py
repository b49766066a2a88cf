"""Allocate a large result. On a CPU, getting fresh pages can take longer than the search that fills them."""

import ctypes
import functools
import mmap

import torch


@functools.cache
def reuse_freed_pages() -> None:
    """glibc keeps up to twice the largest block under 32 MB that it has seen freed, and gives the rest back. So a
    result of several arrays would get fresh pages at every call. Freeing one such block raises that threshold for the
    whole process, which glibc cannot undo. The architecture page has the figure that pays for it."""
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def allocate(shape: tuple[int | torch.SymInt, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, but a large CPU tensor asks Linux for huge pages, which fill faster."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes >= 2**20 and hasattr(mmap, "MADV_HUGEPAGE"):
        reuse_freed_pages()
        first_page = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.pythonapi.madvise(first_page, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
