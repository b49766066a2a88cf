"""Making tensors on the pretended GPU, moving them, and reading them."""

import functools

import torch
from torch import Tensor
from torch._C import TensorBase

from tests.pretend_gpu.gpu import DEVICE, GPU, HOST, called_by_us, changed, is_cuda, place_of, put, storage_of, wait

FACTORIES = "empty zeros ones full arange linspace logspace eye triu_indices"
RANDOM_FACTORIES = "rand randn randint randperm"
LIKE_A_TENSOR = "empty_like zeros_like ones_like full_like rand_like randn_like"
METHODS = "new_empty new_zeros new_ones new_full"

generator = torch.Generator()  # a GPU draws other numbers than the CPU, and does not use up the CPU's


def place_for(device, ours):
    """A library says "cpu" for both places."""
    if is_cuda(device):
        return GPU
    return HOST if ours and device is not None and torch.device(device).type == "cpu" else None


def factory(real, random=False, inherits=False):
    @functools.wraps(real)
    def make(*args, device=None, **options):
        place = place_for(device, ours := called_by_us())
        if device is None and not inherits and (ours or not random):  # `gradcheck` draws on the CPU for any device
            place = HOST
        if place == GPU and random:
            if options.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            options["generator"] = generator
        with changed(destination=place):
            return real(*args, device="cpu" if place == GPU else device, **options)

    return make


class Move(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, source, place):
        with changed(destination=place):
            return tensor.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, ctx.source, ctx.place = inputs

    @staticmethod
    def backward(ctx, grad):
        return Move.apply(grad, ctx.place, ctx.source), None, None

    @staticmethod
    def jvp(ctx, tangent, *places):
        return Move.apply(tangent, ctx.source, ctx.place)


def moved(tensor, place):
    source = place_of(tensor) or HOST
    if place is None or place == source or storage_of(tensor) is None:
        return tensor
    wait(f"a copy from {source} to {place}")
    return Move.apply(tensor, source, place)


def from_values(real):
    @functools.wraps(real)
    def make(values, *args, device=None, requires_grad=False, **options):
        ours = called_by_us()
        result = real(values, *args, device="cpu" if is_cuda(device) else device, **options)
        put(storage_of(result), HOST if ours else None)
        result = moved(result, place_for(device, ours))
        return result.requires_grad_() if requires_grad else result

    return make


def new_tensor(tensor, values, **options):
    return moved(TensorBase.new_tensor(tensor, values, **options), place_of(tensor))


def from_numpy(array, real=torch.from_numpy):
    tensor = real(array)
    put(storage_of(tensor), HOST if called_by_us() else None)
    return tensor


def to(tensor, *args, **options):
    target = options.get("device", args[0] if args and not isinstance(args[0], torch.dtype) else None)
    place = place_of(target) if isinstance(target, Tensor) else place_for(target, called_by_us())
    args = ["cpu" if is_cuda(value) else value for value in args]
    options = {name: "cpu" if is_cuda(value) else value for name, value in options.items()}
    return moved(TensorBase.to(tensor, *args, **options), place)


def numpy(tensor, *, force=False):
    if place_of(tensor) == GPU and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return TensorBase.numpy(moved(tensor, HOST), force=force)


def tolist(tensor):
    if place_of(tensor) == GPU:
        wait("tolist")
    return TensorBase.tolist(tensor)


def deepcopy(tensor, memo, real=Tensor.__deepcopy__):
    copy = real(tensor, memo)
    put(storage_of(copy), place_of(tensor))
    return copy


def seen_on_the_gpu(name, value):
    def get(tensor):
        return value if called_by_us() and place_of(tensor) == GPU else getattr(TensorBase, name).__get__(tensor)

    return property(get)


def install():
    for name, value in {"device": DEVICE, "is_cuda": True, "is_cpu": False}.items():
        setattr(Tensor, name, seen_on_the_gpu(name, value))
    for owner, names, options in (
        (torch, FACTORIES, {}),
        (torch, RANDOM_FACTORIES, {"random": True}),
        (torch, LIKE_A_TENSOR, {"inherits": True}),
        (Tensor, METHODS, {"inherits": True}),
    ):
        for name in names.split():
            setattr(owner, name, factory(getattr(owner, name), **options))
    for name in f"{FACTORIES} {RANDOM_FACTORIES} {LIKE_A_TENSOR}".split():  # TorchScript cannot compile the stand-ins
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    torch.tensor, torch.as_tensor = from_values(torch.tensor), from_values(torch.as_tensor)
    torch.from_numpy, Tensor.new_tensor = from_numpy, new_tensor
    Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.__deepcopy__ = to, numpy, tolist, deepcopy
    Tensor.cpu = lambda tensor: moved(tensor, HOST)
    Tensor.cuda = lambda tensor, device=None: moved(tensor, GPU)
    torch.cuda.manual_seed_all = lambda seed: generator.manual_seed((seed + 1) % 2**63)
    torch.serialization.register_package(
        0,
        tagger=lambda storage: getattr(storage, "place", None),
        deserializer=lambda storage, place: put(storage, GPU) if place.startswith("cuda") else None,
    )
