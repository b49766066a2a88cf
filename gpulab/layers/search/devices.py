"""The one place where the devices differ. The kernels are the same, but the steps between them are not.

A search asks `path_for(device)` for those steps. In lockstep, CPU tensors take the CUDA path.
"""

import numpy as np
import torch

from gpulab.layers.running_lockstep import running_lockstep


class CpuPath:
    """NumPy does the steps. It is several times as fast as torch at them, and leaves no threads spinning on the cores
    that the kernels need."""

    reading_waits = False  # Python may look at any value
    cached_points = 2**18  # so many points fit in the cache, so up to there the order of the queries does not matter
    thread_per_pair = False  # a second pass to write the pairs would only cost time
    skin_pairs = 30_000  # beyond so many, a skin was measured to be no quicker than a fresh search

    def count_up(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(np.arange(count))

    def sort_keys(self, keys: torch.Tensor) -> torch.Tensor:
        """Sort by the high 32 bits. The low ones ascend already."""
        keys.numpy().sort()
        return keys

    def bucket_ends(self, sorted_keys: torch.Tensor, buckets: int) -> torch.Tensor:
        """How many keys lie in each bucket or before it. The high 32 bits of a key are its bucket."""
        return torch.from_numpy(np.bincount(sorted_keys.numpy() >> 32, minlength=buckets).cumsum().astype(np.int32))

    def count_each(self, numbers: torch.Tensor, highest: int) -> torch.Tensor:
        """How often each number occurs, after clamping them from 0 to `highest`."""
        return torch.from_numpy(np.bincount(numbers.numpy().clip(0, highest), minlength=highest + 1))

    def count_true(self, mask: torch.Tensor) -> int | torch.Tensor:
        return int(np.count_nonzero(mask.numpy()))

    def true_rows(self, mask: torch.Tensor, room: int) -> torch.Tensor:
        """The rows that are true. Whatever follows them is not to be read."""
        return torch.from_numpy(mask.numpy().nonzero()[0])

    def equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return np.array_equal(first.numpy(), second.numpy())


class CudaPath:
    """The same steps with torch's kernels. Only `equal` makes the host wait."""

    reading_waits = True  # for all the work that is queued, so a search asserts on the device instead
    cached_points = 0  # the threads of a warp should always read the same points
    thread_per_pair = True  # so that neighboring threads write neighboring rows
    skin_pairs = 1_000_000  # likewise, but predicted for a T4

    def count_up(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.arange(count, device=device)

    def sort_keys(self, keys: torch.Tensor) -> torch.Tensor:
        return keys[(keys >> 32).int().sort(stable=True).indices]  # a radix sort takes half as long on 32 bits

    def bucket_ends(self, sorted_keys: torch.Tensor, buckets: int) -> torch.Tensor:
        numbers = torch.arange(buckets, device=sorted_keys.device)
        return torch.searchsorted(sorted_keys >> 32, numbers, right=True, out_int32=True)  # `bincount` would wait

    def count_each(self, numbers: torch.Tensor, highest: int) -> torch.Tensor:
        ones = numbers.new_ones(1).expand(len(numbers))
        return numbers.new_zeros(highest + 1).index_add_(0, numbers.clamp(0, highest), ones)

    def count_true(self, mask: torch.Tensor) -> int | torch.Tensor:
        return mask.sum()

    def true_rows(self, mask: torch.Tensor, room: int) -> torch.Tensor:
        return mask.nonzero_static(size=room)[:, 0]

    def equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return torch.equal(first, second)


CPU_PATH, CUDA_PATH = CpuPath(), CudaPath()


def path_for(device: torch.device) -> CpuPath | CudaPath:
    return CUDA_PATH if is_gpu(device) or running_lockstep() else CPU_PATH


def is_gpu(device: torch.device) -> bool:
    """For what lockstep does not imitate: streams, CUDA graphs, copies from the host, and the size of the memory."""
    return device.type == "cuda"


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if is_gpu(device) else None


def is_capturing(device: torch.device) -> bool:
    """A CUDA graph is recording the work on this device, so no value can be read."""
    return is_gpu(device) and torch.cuda.is_current_stream_capturing()
