"""Against PhysicsNeMo's own MeshGraphNet."""

import importlib
import inspect

import pytest
import torch
from torch import nn
from torch_geometric.data import Data

from gpulab import replace_layer_norms
from gpulab.models import MeshGraphNet
from tests.engine_on_cpu import engine_on_cpu
from tests.helpers import rand

WIDTHS = [f"hidden_dim_{part}" for part in ("processor", "node_encoder", "edge_encoder", "node_decoder")]
DEPTHS = [
    f"num_layers_{part}"
    for part in ("node_processor", "edge_processor", "node_encoder", "edge_encoder", "node_decoder")
]
SMALL = {"input_dim_nodes": 4, "input_dim_edges": 3, "output_dim": 2, "processor_size": 2} | dict.fromkeys(WIDTHS, 8)
EQUAL = [
    {},
    {"mlp_activation_fn": "silu"},
    {"aggregation": "mean"},
    {"do_concat_trick": True, "mlp_activation_fn": "silu", "aggregation": "mean"},
    {"num_processor_checkpoint_segments": 2, "checkpoint_offloading": False},
    {"norm_type": "TELayerNorm", "recompute_activation": False},
]
REFUSED = [
    {"mlp_activation_fn": "gelu"},
    {"mlp_activation_fn": "prelu"},
    {"mlp_activation_fn": "relu6"},
    {"aggregation": "max"},
    {"processor_size": 0},
    {"num_layers_node_processor": None},
    *({name: 16} for name in WIDTHS[1:]),
    *({name: depth} for name in DEPTHS for depth in (1, 3)),
]


@pytest.fixture
def library(peers):
    with torch.compiler.set_stance("force_eager"):  # its concat trick would compile C++
        yield importlib.import_module("physicsnemo.models.meshgraphnet")


def build(library, **options):
    model = library.MeshGraphNet(**SMALL | options).double()
    for parameter in model.parameters():  # fresh norms are all alike
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def assert_equal_models(ours, theirs):
    edge_index = (rand(2, 60) * 17).long()  # the last nodes have no edges
    features = [rand(*shape, dtype=torch.float64).requires_grad_() for shape in ((20, 4), (60, 3))]
    results = []
    for output in (ours(*features, edge_index), theirs(*features, Data(edge_index=edge_index, num_nodes=20))):
        results.append([output, *torch.autograd.grad(output.sin().sum(), features)])
    torch.testing.assert_close(*results)


def test_every_option_of_their_constructor_is_tried(library):
    tried = {name for options in [SMALL, *EQUAL, *REFUSED] for name in options}
    assert tried == set(inspect.signature(library.MeshGraphNet.__init__).parameters) - {"self"}


@pytest.mark.filterwarnings("ignore:TELayerNorm is not supported")
@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.parametrize("options", EQUAL, ids=str)
def test_outputs_and_gradients_are_theirs(library, options, backend):
    theirs = build(library, **options)
    ours = MeshGraphNet.from_physicsnemo(theirs, backend=backend)
    assert_equal_models(ours, theirs)
    assert ours.backend == backend and ours.low_memory == ("num_processor_checkpoint_segments" in options)


def test_options_that_only_save_memory_on_a_gpu_change_nothing(library):
    plain = build(library, mlp_activation_fn="silu")
    saving = {"recompute_activation": True, "num_processor_checkpoint_segments": 1, "checkpoint_offloading": True}
    theirs = build(library, mlp_activation_fn="silu", **saving)
    theirs.load_state_dict(plain.state_dict())
    assert_equal_models(MeshGraphNet.from_physicsnemo(theirs, low_memory=False), plain)


@pytest.mark.parametrize("options", REFUSED, ids=str)
def test_an_option_that_we_lack_is_named(library, options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"cannot represent {name}={value!r}"):
        MeshGraphNet.from_physicsnemo(build(library, **options))


def test_the_copy_keeps_eps_mode_and_frozen_weights_and_shares_nothing(library):
    theirs = replace_layer_norms(build(library)).eval()
    theirs.edge_encoder.model[5].eps = 0.1
    theirs.node_encoder.requires_grad_(False)
    random_state = torch.get_rng_state()
    ours = MeshGraphNet.from_physicsnemo(theirs, norm=nn.LayerNorm)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_equal_models(ours, theirs)
    assert not any(module.training for module in ours.modules())
    assert all(weight.requires_grad != name.startswith("node_encoder") for name, weight in ours.named_parameters())
    assert not {weight.data_ptr() for weight in ours.parameters()} & {w.data_ptr() for w in theirs.parameters()}
    moved = MeshGraphNet.from_physicsnemo(theirs.to("meta", torch.bfloat16))
    assert all(weight.is_meta and weight.dtype == torch.bfloat16 for weight in moved.parameters())


def test_transformer_engines_norms_are_read(library):
    plain, theirs = build(library), build(library)
    with engine_on_cpu() as engine:
        for mlp in theirs.modules():
            if isinstance(mlp, nn.Sequential) and len(mlp) == 6:
                mlp[5] = engine.LayerNorm(8, device="cpu", dtype=torch.float64)
        theirs.load_state_dict(plain.state_dict(), strict=False)
        assert_equal_models(MeshGraphNet.from_physicsnemo(theirs), plain)
        theirs.node_encoder.model[5].zero_centered_gamma = True
        with pytest.raises(ValueError, match="zero_centered_gamma"):
            MeshGraphNet.from_physicsnemo(theirs)


CHANGES = {
    "hooks of model.node_decoder": lambda model: model.node_decoder.register_forward_hook(print),
    "hooks of model.node_encoder": lambda model: model.node_encoder.register_full_backward_hook(print),
    "forward of model.node_decoder": lambda model: setattr(model.node_decoder, "default_forward", print),
    "parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.node_decoder.model[0]),
    "forward of model.processor": lambda model: setattr(model.processor, "forward", print),
    "Dropout": lambda model: model.node_decoder.model.append(nn.Dropout()),
    "RMSNorm": lambda model: setattr(model.node_encoder.model, "5", nn.RMSNorm(8)),
    "bias=False": lambda model: setattr(model.node_decoder.model[0], "bias", None),
    "tied weight": lambda model: setattr(model.node_encoder.model, "2", model.edge_encoder.model[2]),
    "dtype": lambda model: model.node_decoder.float(),
    "'mean' with 'sum'": lambda model: setattr(model.processor.processor_layers[1], "aggregation", "mean"),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_later_change_is_named(library, named):
    CHANGES[named](theirs := build(library))
    with pytest.raises(ValueError, match=f"cannot represent.*{named}"):
        MeshGraphNet.from_physicsnemo(theirs)


@pytest.mark.parametrize("name", ["HybridMeshGraphNet", "MeshGraphKAN", "BiStrideMeshGraphNet"])
def test_their_other_models_are_named(library, name):
    with pytest.raises(ValueError, match=name):
        MeshGraphNet.from_physicsnemo(getattr(library, name)(4, 3, 2, processor_size=1))


def test_options_cannot_make_it_another_model(library):
    theirs = build(library, aggregation="mean")
    assert_equal_models(MeshGraphNet.from_physicsnemo(theirs, aggregation="mean"), theirs)
    with pytest.raises(ValueError, match="aggregation='sum' contradicts"):
        MeshGraphNet.from_physicsnemo(theirs, aggregation="sum")
    with pytest.raises(ValueError, match="BatchNorm1d"):
        MeshGraphNet.from_physicsnemo(theirs, norm=nn.BatchNorm1d)
    with pytest.raises(TypeError, match="got OrderedDict"):
        MeshGraphNet.from_physicsnemo(theirs.state_dict())
