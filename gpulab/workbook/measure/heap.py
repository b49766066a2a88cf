"""Give freed memory back to the system. A call that reused those pages would seem to need none."""

import ctypes
import gc
import sys

BLOCK = 120_000  # bytes. From 128 KiB on, glibc may take a block from outside its heaps.


class HeapSizes(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("trimmable", ctypes.c_size_t))


def release_memory() -> None:
    """glibc trims the gaps of every heap, but the free end only of its main one. A thread that is refused memory moves
    to another heap for good, whose end may hold 64 MB. A block in use behind that end turns it into a gap."""
    gc.collect()
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    blocks = [libc.malloc(BLOCK)]
    in_another_heap = (blocks[0] or 0) > libc.sbrk(ctypes.c_long(0))
    if in_another_heap and hasattr(libc, "mallinfo2"):  # new in glibc 2.33
        libc.mallinfo2.restype = HeapSizes
        blocks += [libc.malloc(BLOCK) for _ in range(libc.mallinfo2().free // BLOCK)]
    for block in blocks[:-1]:
        libc.free(block)
    libc.malloc_trim(0)
    libc.free(blocks[-1])
