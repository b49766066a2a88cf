"""Each of these is right on a CPU and wrong on a GPU. The pretended GPU must tell."""

import pytest
import torch
import warp as wp

from gpulab.workbook import run_kernel
from tests.helpers import PRETENDED, replayed

pytestmark = pytest.mark.skipif(not PRETENDED, reason="tests the pretended GPU: run `make test-pretend-gpu`")


@wp.kernel
def add_to(total: wp.array[float], values: wp.array[float]):
    total[wp.tid()] += values[wp.tid()]


class ForgetsTheDevice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * torch.ones(3))


@torch.library.custom_op("planted::forgets_the_device", mutates_args=())
def forgets_the_device(x: torch.Tensor) -> torch.Tensor:
    return x + torch.ones(3)


def captured(function):
    return lambda x: replayed(lambda: function(x), [], [])


def launch(x, values, stream=None):
    wp.init()
    stream = wp.stream_from_torch(stream or x.device)
    wp.launch(add_to, 3, [wp.from_torch(x), wp.from_torch(values)], device="cuda:0", stream=stream)


def drops_a_wrapper(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        run_kernel(add_to, 3, x, x)
        wp.stream_from_torch(x.device)
        run_kernel(add_to, 3, x, x)


def keeps_a_tensor(x):
    kept = []
    torch.compile(lambda: kept.append(x + 1), mode="reduce-overhead")()


FAULTS = {  # the fault, and words of its error
    "mixed devices": (lambda x: x + torch.ones(3), "same device"),
    "in a backward pass": (lambda x: ForgetsTheDevice.apply(x.requires_grad_()).sum().backward(), "same device"),
    "in a custom op": (forgets_the_device, "same device"),
    "a module that was not moved": (lambda x: torch.nn.Linear(3, 1)(x), "same device"),
    "a host tensor indexed from the GPU": (lambda x: torch.ones(3)[x.long()], "same device"),
    "in a Warp launch": (lambda x: launch(x, torch.ones(3)), "has an array on cpu"),
    "a second GPU": (lambda x: x.to("cuda:1"), "invalid device ordinal"),
    "numpy": (lambda x: x.numpy(), "Use Tensor.cpu"),
    "scipy or matplotlib": (lambda x: x.__array__(), "Use Tensor.cpu"),
    "a CPU generator": (lambda x: torch.rand(3, device=x.device, generator=torch.Generator()), "generator"),
    "a product of integers": (lambda x: x.long() @ x.long(), "not implemented"),
    "a norm of two dtypes": (lambda x: torch.layer_norm(x.half(), [3], x, x), "one dtype"),
    "item in a capture": (captured(lambda x: x.sum().item()), "capturing"),
    "tolist in a capture": (captured(lambda x: x.tolist()), "capturing"),
    "a mask in a capture": (captured(lambda x: x[x > 0]), "capturing"),
    "a copy in a capture": (captured(lambda x: torch.tensor([1, 2], device=x.device)), "capturing"),
    "another stream": (lambda x: launch(x, x, torch.cuda.Stream()), "not launched on torch's current stream"),
    "a dropped stream wrapper": (drops_a_wrapper, "unregistered"),
    "a tensor kept from the warm-up": (keeps_a_tensor, "cudagraph pool"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_refused(cuda, name):
    fault, words = FAULTS[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        fault(torch.ones(3, device=cuda))


def test_a_graph_runs_only_when_it_is_replayed(cuda):
    x = torch.ones(3, device=cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = 2 * x + torch.arange(3, device=cuda)
    assert y.tolist() == [0, 0, 0]
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [10, 11, 12]


def test_random_numbers_and_the_order_of_atomics_are_not_the_cpus(cuda):
    torch.manual_seed(0)
    values = torch.rand(10_000, device=cuda)
    assert not torch.equal(values.cpu(), torch.rand(10_000))
    index = torch.zeros(10_000, dtype=torch.int64, device=cuda)
    assert len({values.new_zeros(1).index_add_(0, index, values).item() for _ in range(9)}) > 1
