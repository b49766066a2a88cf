"""Warp, Triton, CUDA C and DGL on the pretended GPU. Warp's CPU builds, Triton's interpreter and lockstep run them."""

import contextlib
import functools

import torch
import warp as wp
from torch.utils._python_dispatch import _disable_current_modes
from warp._src import context

from gpulab.layers.running_lockstep import running_lockstep
from gpulab.lockstep import lockstep
from gpulab.lockstep.cuda_c import driver as cuda_driver
from gpulab.lockstep.cuda_c import launch as cuda_launch
from gpulab.models.message_passing import import_dgl
from tests.pretend_gpu.gpu import DEFAULT_STREAM, GPU, HOST, launched, place_of, state

DLPACK_CUDA = 2
registered = set()  # the torch streams that Warp knows


class WarpStream:
    """As in Warp, dropping any wrapper of a side stream unregisters that stream."""

    def __init__(self, stream=None):
        assert context.runtime is not None, "Warp must be started before it can wrap a stream"
        self.stream = stream if isinstance(stream, torch.cuda.Stream) else state.stream
        registered.add(self.stream)

    def __del__(self, registered=registered, default=DEFAULT_STREAM):
        if self.stream is not default:
            registered.discard(self.stream)


def places_behind(value):
    if isinstance(value, torch.Tensor):
        yield place_of(value)
    elif isinstance(value, wp.array):
        yield from places_behind(value._tensor) if hasattr(value, "_tensor") else [getattr(value, "place", None)]
    elif hasattr(value, "_cls"):  # a struct
        for field in value._cls.vars:
            yield from places_behind(getattr(value, field))


def array_from_pointer(array, pointer, dtype, shape, strides, capacity, device, *rest, real=wp.array._init_from_ptr):
    """An address has no mark, so the array is where its maker says that it is."""
    real(array, pointer, dtype, shape, strides, capacity, device, *rest)
    if isinstance(device, str):
        array.place = GPU if device.startswith("cuda") else HOST


def check_launch(kernel, inputs, device, stream):
    on_gpu = str(device).startswith("cuda")
    for place in (place for value in inputs for place in places_behind(value)):
        if place == (HOST if on_gpu else GPU):
            raise RuntimeError(f"{kernel.key} is launched on {device}, but has an array on {place}")
    if on_gpu and running_lockstep():
        raise ValueError(f"lockstep runs on CPU tensors, got a launch on {device}")
    if on_gpu and (stream is None or stream.stream is not state.stream):
        raise RuntimeError(f"{kernel.key} is not launched on torch's current stream")
    if on_gpu and stream.stream not in registered:
        raise RuntimeError(f"{kernel.key} is launched on a stream that a dropped wrapper has unregistered")


class Recorded:
    """A launch that was recorded for the GPU. Each replay is checked as a launch of its own."""

    def __init__(self, launch):
        self.whole_launch = launch

    def set_dim(self, dim):
        self.dim = dim

    def set_params(self, inputs):
        self.inputs = inputs

    def launch(self, stream=None):
        self.whole_launch(dim=self.dim, inputs=self.inputs, stream=stream)


def checked(real):
    def launch(kernel, dim=None, inputs=(), *args, device=None, stream=None, **options):
        if device is None or not isinstance(device, str):  # a peer, which sees the CPU
            return real(kernel, dim=dim, inputs=inputs, device=device, **options)
        check_launch(kernel, inputs, device, stream)
        if device != "cpu" and options.pop("record_cmd", False):
            return Recorded(functools.partial(launch, kernel, device=device, **options))
        inputs = [torch._C.TensorBase.numpy(value) if torch.is_tensor(value) else value for value in inputs]
        run = functools.partial(real, kernel, *args, dim=dim, inputs=inputs, device=device, **options)
        if device != "cpu":
            launched(run)
        return run()

    return launch


def get_device(runtime, name=None, real=context.Runtime.get_device):
    return real(runtime, "cpu" if isinstance(name, str) and name.startswith("cuda") else name)


def load_module(module, device=None, real=wp.load_module, **options):
    """A CPU runs blocks of one thread, whatever a launch on the GPU asks for."""
    real(module, device, **(options | {"block_dim": 1} if str(device).startswith("cuda") else options))


def install_triton():
    from triton.runtime.interpreter import GridExecutor

    def launch(self, *args, real=GridExecutor.__call__, **options):
        if any(torch.is_tensor(value) and place_of(value) == HOST for value in args):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        launched(run := functools.partial(real, self, *args, **options))
        with _disable_current_modes():
            run()

    GridExecutor.__call__ = launch


def launch_cuda_c(source, device, grid, arguments, shared_bytes):
    def run():
        with lockstep(check=False, max_steps=10**12):  # a GPU checks nothing
            cuda_launch.launch_in_lockstep(source, grid, arguments, shared_bytes)

    launched(run)
    run()


def install_dgl():
    """DGL is told the truth about each tensor, so that its own code decides what it can do on a GPU."""
    backend = import_dgl().backend

    def to_dgl(tensor, real=backend.to_dgl_nd):
        array = real(tensor)
        if place_of(tensor) == GPU:
            array.handle.contents.ctx.device_type = DLPACK_CUDA
        return array

    backend.to_dgl_nd = to_dgl


def install():
    wp.array._init_from_ptr = array_from_pointer
    wp.launch, wp.launch_tiled = checked(wp.launch), checked(wp.launch_tiled)
    wp.stream_from_torch, wp.load_module, context.Runtime.get_device = WarpStream, load_module, get_device
    cuda_driver.launch = launch_cuda_c
    with contextlib.suppress(ModuleNotFoundError):
        install_triton()
    with contextlib.suppress(RuntimeError):  # it is not installed
        install_dgl()
