"""`torch.cuda` for the pretended GPU: streams, graphs, memory, autocast, the profiler and `torch.compile`."""

import contextlib
import functools
import gc
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu.gpu import Stream, called_by_us, changed, memory, state, storage_of, wait
from tests.pretend_gpu.ops import READS_BACK, tensors_in

NAME = "a pretended GPU"
TOTAL_BYTES = 2**33
FREE_BYTES = 2**26  # so little that the lessons choose sizes which a CPU can run. More is never refused.


class CUDAGraph:
    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for again in self.launches:
                again()


@contextlib.contextmanager
def capturing(graph):
    graph.launches, graph.pool = [], set()  # it keeps its memory, which its launches know only by address
    with changed(launches=graph.launches, pool=graph.pool, stream=Stream()):
        yield
    with _disable_current_modes():
        for storage in graph.pool:  # a real capture runs nothing, so its results hold no values before a replay
            storage.fill_(0)


def with_cuda_graphs(function):
    """`mode="reduce-overhead"`: a first call warms up in the graphs' memory pool, and later ones are captured."""
    warm = False

    def call(*args, **options):
        nonlocal warm
        with changed(compiled=True, pool=(pool := weakref.WeakSet()), launches=[] if warm else None):
            result = function(*args, **options)
        warm = True
        gc.collect()
        if kept := set(pool) - {storage_of(output) for output in tensors_in(result)}:
            raise RuntimeError(f"Detected {len(kept)} tensor(s) in the cudagraph pool not tracked as outputs")
        return result

    return call


def compile_nothing(function=None, *, mode=None, **options):
    """The compiler would trace our stand-ins, and see CPU tensors."""
    if function is None:
        return functools.partial(compile_nothing, mode=mode)
    return with_cuda_graphs(function) if mode == "reduce-overhead" else function


def reset_peak(device=None):
    memory.peak = memory.allocated


def events_with_kernels(profile, real=torch.profiler.profile.events):
    """Give each innermost op a kernel, so that the code which reads a GPU's timeline has one."""
    events = real(profile)
    for event in events:  # our rules run each op from inside itself, which must not count as two host waits
        is_second = event.cpu_parent and event.cpu_parent.name == "PythonDispatchMode"
        if is_second and event.name.removeprefix("aten::") in READS_BACK:
            event.name += " (pretended)"
    if torch.profiler.ProfilerActivity.CUDA in profile.activities:
        for event in events:
            is_launch = event.name.startswith("warp::") or (event.name.startswith("aten::") and not event.cpu_children)
            if is_launch and not event.kernels:
                event.append_kernel(event.name, 0, event.self_cpu_time_total)
    return events


def for_us(owner, name, pretended):
    real = getattr(owner, name)

    @functools.wraps(real, updated=())
    def either(*args, **options):
        return (pretended if called_by_us() else real)(*args, **options)

    setattr(owner, name, either)


def with_cpu_for_cuda(real):
    @functools.wraps(real)
    def call(*args, **options):
        return real(*("cpu" if isinstance(value, str) and value == "cuda" else value for value in args), **options)

    return call


def start_autocast(self, device_type, dtype=None, *rest, real=torch.autocast.__init__, **options):
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.float16
    real(self, device_type, dtype, *rest, **options)


def join_with_gloo(backend, device_id=None, real=torch.distributed.init_process_group, **options):
    real("gloo", **options)


def install():
    for name, pretended in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=TOTAL_BYTES, multi_processor_count=2),
        "current_stream": lambda device=None: state.stream,
        "stream": lambda stream: changed(stream=stream),
        "synchronize": lambda device=None: wait("synchronize"),
        "_sleep": lambda cycles: None,
        "is_current_stream_capturing": lambda: state.launches is not None,
        "mem_get_info": lambda device=None: (FREE_BYTES, TOTAL_BYTES),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: memory.allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "reset_peak_memory_stats": reset_peak,
    }.items():
        for_us(torch.cuda, name, pretended)
    # These four are classes, which torch's own modules must find while they are imported.
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    torch.cuda.Stream, torch.cuda.CUDAGraph, torch.cuda.graph = Stream, CUDAGraph, capturing

    for_us(torch, "compile", compile_nothing)
    for_us(torch.compiler, "is_compiling", lambda: state.compiled)
    modes = torch._C._len_torch_dispatch_stack
    for_us(torch._C, "_len_torch_dispatch_stack", lambda: max(0, modes() - 1))  # ours is no tracer
    torch.autocast.__init__ = start_autocast
    torch.is_autocast_enabled = with_cpu_for_cuda(torch.is_autocast_enabled)
    torch.get_autocast_dtype = with_cpu_for_cuda(torch.get_autocast_dtype)
    torch.amp.GradScaler.__init__ = with_cpu_for_cuda(torch.amp.GradScaler.__init__)
    torch.distributed.init_process_group = join_with_gloo
    torch.profiler.profile.events = events_with_kernels
