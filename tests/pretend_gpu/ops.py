"""Every torch op passes through here, also in backward passes and inside custom ops, and is held to a GPU's rules."""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.gpu import GPU, HOST, changed, launched, place_of, put, state, storage_of, wait

READS_BACK = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "linalg_pinv", "_linalg_svd", "_linalg_check_errors"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "mv", "dot"}
HALVES = torch.float16, torch.bfloat16
TORCHS_OWN = "aten", "prim", "prims", "profiler", "c10d"

shuffler = torch.Generator().manual_seed(0)


def tensors_in(*values):
    """torch's `tree_leaves` would take a third of the time of each op."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def check_places(name, args, tensors):
    """A number on the host may take part in any op, and indices on the host are copied."""
    strays = [t for t in tensors if place_of(t) == HOST and (t.ndim or (t is args[0] and name.endswith("_")))]
    if not strays:
        return
    only_indices = name in INDEXING and all(any(t is index for index in args[1]) for t in strays)
    if name != "copy_" and not only_indices:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
    wait(f"{name} between devices")


def check_op(name, args, options, tensors):
    check_places(name, args, tensors)
    if name in PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {args[0].dtype}')
    if name == "native_layer_norm" and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError("CUDA's layer_norm takes one dtype")
    if name == "_assert_async" and len(args) > 1 and len(args[1].encode()) >= 255:
        raise RuntimeError("Message length must be smaller than 255")
    by_mask = name in INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if name in READS_BACK or by_mask or (name == "repeat_interleave" and options.get("output_size") is None):
        wait(name)


def run_as_a_gpu_would(op, name, args, options):
    if name in ("index_add", "index_add_") and args[2].ndim:  # atomics arrive in any order
        total, axis, index, rows, *rest = args
        order = torch.randperm(len(index), generator=shuffler)
        return op(total, axis, index[order], rows.index_select(axis, order), *rest, **options)
    if name in PRODUCTS and all(tensor.dtype == args[0].dtype in HALVES for tensor in args):
        if "out" in options:
            others = {key: value for key, value in options.items() if key != "out"}
            return options["out"].copy_(run_as_a_gpu_would(op.overloadpacket.default, name, args, others))
        wide = op(*(tensor.float() for tensor in args), **options)  # as tensor cores sum, and far quicker on a CPU
        return args[0].copy_(wide) if name.endswith("_") else wide.to(args[0].dtype)
    if name == "native_layer_norm_backward" and args[0].dtype in HALVES:  # CUDA's kernel sums in float32
        wide = op(*(value.float() if torch.is_tensor(value) else value for value in args), **options)
        return tuple(None if grad is None else grad.to(args[0].dtype) for grad in wide)
    if name == "native_layer_norm" and args[0].dtype in HALVES:  # and keeps its statistics in float32
        y, *statistics = op(*(value.float() if torch.is_tensor(value) else value for value in args), **options)
        return y.to(args[0].dtype), *statistics
    return op(*args, **options)


def between_graphs(op):
    """`torch.compile` keeps an op out of its CUDA graphs if the op asks for that."""
    asks = torch.Tag.cudagraph_unsafe in op.tags
    return changed(launches=None, pool=None) if state.compiled and asks else contextlib.nullcontext()


class GpuRules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and importing the compiler takes seconds

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options, name = options or {}, op.overloadpacket.__name__
        tensors = tensors_in(args, options)
        if any(storage_of(tensor) is None for tensor in tensors):
            return op(*args, **options)
        if op.namespace not in TORCHS_OWN:
            if any(place_of(tensor) == GPU for tensor in tensors):
                for tensor in tensors:  # what a library made for this call, as `gradcheck` does, was meant for the GPU
                    put(storage_of(tensor), GPU)
            with self, between_graphs(op):  # by itself, a mode does not see inside a custom op
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **options)
        places = {place_of(tensor) for tensor in tensors if tensor.ndim or len(tensors) == 1 or place_of(tensor) == GPU}
        place = state.destination or (GPU if GPU in places else HOST if HOST in places else None)
        if GPU in places and name != "set_":
            check_op(name, args, options, tensors)
        result = run_as_a_gpu_would(op, name, args, options) if place == GPU else op(*args, **options)
        outputs = tensors_in(result)
        for output in outputs:
            put(storage_of(output), place)

        def again():
            for old, new in zip(outputs, tensors_in(op(*args, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if place == GPU and "empty" not in name and torch.Tag.inplace_view not in op.tags:
            launched(again)
        return result


def layer_norm(x, shape, weight=None, bias=None, *rest, real=torch.layer_norm):
    """CUDA's autocast runs it in float32, and its half-precision kernel sums in float32. The CPU's do neither."""
    if place_of(x) != GPU or x.dtype == torch.float64:
        return real(x, shape, weight, bias, *rest)
    autocast = torch.is_autocast_enabled("cpu")
    if not autocast:
        check_op("native_layer_norm", [x], {}, tensors_in(x, weight, bias))
    y = real(x.float(), shape, *(None if value is None else value.float() for value in (weight, bias)), *rest)
    return y if autocast else y.to(x.dtype)


def run_thread(thread, real=threading.Thread.run):
    with GpuRules():
        real(thread)


def install():
    GpuRules().__enter__()
    threading.Thread.run = run_thread
    torch.layer_norm = layer_norm
