"""Give freed memory back to the system. A call that reused those pages would seem to need none."""

import ctypes
import gc
import sys

BLOCK = 120_000  # bytes. From 128 KiB on, glibc may take a block from outside its heaps.


class HeapSizes(ctypes.Structure):
    _fields_ = (
        ("total", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 7),
        ("free", ctypes.c_size_t),
        ("trimmable", ctypes.c_size_t),
    )


def release_memory() -> None:
    """glibc trims the gaps of every heap, but the free end only of its main one. A thread that is refused memory moves
    to another heap for good, whose end may hold 64 MB. A block in use behind that end turns it into a gap."""
    gc.collect()
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    blocks = [libc.malloc(BLOCK)]
    if hasattr(libc, "mallinfo2"):  # new in glibc 2.33
        libc.mallinfo2.restype = HeapSizes
        sizes, end_of_main_heap = libc.mallinfo2(), libc.sbrk(ctypes.c_long(0))
        # Other heaps lie far above the main one, or far below it if the stack has no limit.
        if abs((blocks[0] or 0) - end_of_main_heap) > sizes.total:
            blocks += [libc.malloc(BLOCK) for _ in range(sizes.free // BLOCK)]
    for block in blocks[:-1]:
        libc.free(block)
    libc.malloc_trim(0)
    libc.free(blocks[-1])
