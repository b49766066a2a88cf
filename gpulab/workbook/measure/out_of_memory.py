"""Tell running out of memory from any other error."""

import errno
import re

import torch

# What libraries say when they have no type of error for it. Anything can be allocated, so a loose word will not do.
REFUSALS = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",  # torch
    r"\bCUDA\b.{0,20}\bout of memory|CUBLAS_STATUS_ALLOC_FAILED",  # the driver, through torch, Warp, Triton or DGL
    r"Failed to allocate [\d,]+ bytes",  # Warp
    r"could not allocate memory|failed to allocate memory$",  # vesin
    r"std::bad_alloc|Cannot allocate memory",  # C++ and C
    r"^can't start new thread$",  # no room for its stack
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return any(re.search(refusal, str(error)) for refusal in REFUSALS)
