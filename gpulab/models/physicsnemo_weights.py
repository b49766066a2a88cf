"""Read PhysicsNeMo's MeshGraphNet, and refuse by name whatever ours cannot represent.

It looks at the modules themselves, since they may have changed after they were built. It does not import the library.
"""

from typing import Any

import torch
from torch import nn

from gpulab.layers.torch_internals import has_hooks

# The classes whose `forward` we know, by library. An activation is checked apart, to name its option.
KNOWN = {
    "physicsnemo": (
        "MeshGraphNet",
        "MeshGraphNetProcessor",
        "MeshEdgeBlock",
        "MeshNodeBlock",
        "MeshGraphMLP",
        "MeshGraphEdgeMLPConcat",
        "MeshGraphEdgeMLPSum",
    ),
    "torch": ("Module", "Sequential", "Linear", "LayerNorm", "ReLU", "SiLU"),
    "transformer_engine": ("LayerNorm", "FusibleOperation", "BasicOperation"),
    "gpulab": ("LayerNorm",),
}
ENCODERS = {"node_encoder": "node_encoder", "edge_encoder": "edge_encoder", "decoder": "node_decoder"}  # ours: theirs


def refusal(what: str) -> ValueError:
    return ValueError(f"gpulab's MeshGraphNet cannot represent {what}")


def runs_known_forward(module: nn.Module) -> bool:
    for method in ("forward", "default_forward"):  # their MLPs' `forward` calls the second
        owner = next((parent for parent in type(module).__mro__ if method in vars(parent)), nn.Module)
        if method in vars(module) or owner.__name__ not in KNOWN.get(owner.__module__.split(".")[0], ()):
            return False
    return True


def is_layer_norm(module: nn.Module) -> bool:
    """Transformer Engine's is no `nn.LayerNorm`."""
    return any(parent.__name__ == "LayerNorm" for parent in type(module).__mro__)


def check_modules(model: nn.Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        if has_hooks(module):
            raise refusal(f"the hooks of {name}")
        if nn.utils.parametrize.is_parametrized(module):
            raise refusal(f"the parametrization of {name}")
        if not runs_known_forward(module):
            raise refusal(f"the forward of {name}, a {type(module).__name__}")
        if getattr(module, "zero_centered_gamma", False):
            raise refusal(f"zero_centered_gamma in {name}")
    parameters = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in parameters:
            raise refusal(f"the tied weight {name}")
    kinds = {f"{parameter.dtype} on {parameter.device}" for parameter in parameters.values()}
    if len(kinds) > 1:
        raise refusal(f"weights of more than one dtype or device: {', '.join(sorted(kinds))}")


def layers_of(mlp: Any) -> list[nn.Module]:
    """With `do_concat_trick`, the first layer is kept as three matrices. This joins them."""
    if not isinstance(mlp.model, nn.Sequential):
        return []
    if not hasattr(mlp, "lin_efeat"):
        return list(mlp.model)
    weight = torch.cat([mlp.lin_efeat, mlp.lin_src, mlp.lin_dst], 1)
    if len({part.requires_grad for part in (mlp.lin_efeat, mlp.lin_src, mlp.lin_dst)}) > 1:
        raise refusal("a first layer of which only a part is frozen")
    first = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    first.weight, first.bias = nn.Parameter(weight, mlp.lin_efeat.requires_grad), mlp.bias
    return [first, *mlp.model]


def read_mlp(mlp: nn.Module, option: str, hidden: int) -> list[nn.Module]:
    """`option` is the MLP's name in the options of PhysicsNeMo's constructor."""
    layers = layers_of(mlp)
    linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
    if len(linears) != 3:
        raise refusal(f"num_layers_{option}={len(linears) - 1 if linears else None}: each MLP has 2 hidden layers")
    if (width := linears[0].out_features) != hidden:
        raise refusal(f"hidden_dim_{option}={width}: it must equal hidden_dim_processor={hidden}")
    norms = 0 if option == "node_decoder" else 1
    if layers[:5:2] != linears or len(layers) != 5 + norms or not all(map(is_layer_norm, layers[5:])):
        raise refusal(f"the layers of the {option}: {', '.join(type(layer).__name__ for layer in layers)}")
    return layers


def only_choice(option: str, found: set[str], choices: tuple[str, ...]) -> str:
    if len(found) > 1 or not found <= set(choices):
        raise refusal(f"{option}={' with '.join(map(repr, sorted(found)))}: it takes one of {choices}")
    return found.pop()


def read_model(model: nn.Module) -> tuple[dict[str, Any], dict[str, list[nn.Module]]]:
    """The arguments of an equal model of ours, and their layers under the names of our MLPs."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be PhysicsNeMo's MeshGraphNet, got {type(model).__name__}")
    if not hasattr(model, "processor") or not runs_known_forward(model):
        raise refusal(f"a {type(model).__name__}: model must be PhysicsNeMo's MeshGraphNet, with its own forward")
    processor: Any = model.processor
    hidden, blocks = processor.input_dim_node, list(processor.processor_layers)
    if not blocks:
        raise refusal("processor_size=0")
    edge_blocks, node_blocks = blocks[::2], blocks[1::2]
    mlps = {ours: read_mlp(getattr(model, theirs), theirs, hidden) for ours, theirs in ENCODERS.items()}
    for number, (edge_block, node_block) in enumerate(zip(edge_blocks, node_blocks, strict=True)):
        mlps[f"blocks.{number}.edge_mlp"] = read_mlp(edge_block.edge_mlp, "edge_processor", hidden)
        mlps[f"blocks.{number}.node_mlp"] = read_mlp(node_block.node_mlp, "node_processor", hidden)

    activations = {type(layer).__name__.lower() for layers in mlps.values() for layer in layers[1:4:2]}
    aggregations = {"sum" if block.aggregation == "add" else block.aggregation for block in node_blocks}
    arguments = {
        "node_inputs": mlps["node_encoder"][0].in_features,
        "edge_inputs": mlps["edge_encoder"][0].in_features,
        "outputs": mlps["decoder"][4].out_features,
        "hidden": hidden,
        "layers": len(node_blocks),
        "activation": only_choice("mlp_activation_fn", activations, ("relu", "silu")),
        "aggregation": only_choice("aggregation", aggregations, ("sum", "mean")),
    }
    check_modules(model)
    return arguments, mlps


def copy_layers(mlps: dict[str, list[nn.Module]], model: nn.Module) -> None:
    """Give our `model` copies of the weights, frozen where theirs are, and each norm's `eps`."""
    for path, layers in mlps.items():
        for number, theirs in enumerate(layers):
            ours = model.get_submodule(f"{path}.{number}")
            names = [name for name, _ in theirs.named_parameters()]
            if names != [name for name, _ in ours.named_parameters()] or is_layer_norm(ours) != is_layer_norm(theirs):
                raise refusal(f"{theirs}, with the parameters {names}, as {ours} in {path}")
            for name, parameter in theirs.named_parameters():
                setattr(ours, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
            if is_layer_norm(theirs):
                ours.eps = theirs.eps
