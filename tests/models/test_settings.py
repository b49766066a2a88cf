"""Weights are not loaded into a model whose settings would make them give other results."""

import io
from functools import partial

import pytest
import torch
from torch import nn

from gpulab.models import MeshGraphNet, SchNet

mesh = partial(MeshGraphNet, 4, 3, 2, hidden=8, layers=2)
atoms = partial(SchNet, 8, 2, 4)
CASES = [
    (mesh, {"activation": "silu"}, "activation='silu', but this MeshGraphNet has activation='relu'"),
    (mesh, {"aggregation": "mean"}, "aggregation='mean', but .* aggregation='sum'"),
    (mesh, {"norm": partial(nn.LayerNorm, eps=0.01)}, "eps='0.01', but .* eps='1e-05'"),
    (mesh, {"norm": partial(nn.GroupNorm, 2)}, "norm='GroupNorm', but .* norm='LayerNorm'"),
    (atoms, {"cutoff": 4}, "cutoff=4.0, but this SchNet has cutoff=5.0"),
]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def same_weights(first, second):
    return all(torch.equal(*pair) for pair in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["alone", "in another module"])
@pytest.mark.parametrize("make, options, message", CASES)
def test_other_settings_are_refused(make, options, message, wrap):
    saved, same, other = wrap(make(**options)), wrap(make(**options)), wrap(make())
    state, before = through_a_file(saved.state_dict()), [weight.clone() for weight in other.parameters()]
    assert list(state) == [name for name, _ in saved.named_parameters()]
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=message):
            other.load_state_dict(state, strict=strict)
    assert all(map(torch.equal, before, other.parameters()))
    same.load_state_dict(state)
    other.load_state_dict(dict(state))
    assert same_weights(saved, same) and same_weights(saved, other)


@pytest.mark.parametrize("make, options, _", CASES)
def test_a_state_dict_without_settings_loads(make, options, _):
    saved, loaded = make(**options), make()
    state = saved.state_dict()
    del state._metadata[""]["settings"]
    loaded.load_state_dict(through_a_file(state))
    assert same_weights(saved, loaded)


def test_another_head_is_no_other_setting():
    saved, loaded = mesh(activation="silu"), mesh(activation="silu")
    loaded.decoder = nn.Sequential(nn.Identity(), nn.ReLU(), nn.Identity())
    loaded.load_state_dict(saved.state_dict(), strict=False)
    assert same_weights(saved.blocks, loaded.blocks)


class OwnNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))


@pytest.mark.parametrize(
    "options", [{"backend": "pyg"}, {"low_memory": True}, {"norm": nn.LayerNorm}, {"norm": OwnNorm}]
)
def test_settings_that_the_weights_do_not_depend_on_may_differ(options):
    for saved, loaded in ((mesh(), mesh(**options)), (mesh(**options), mesh())):
        loaded.load_state_dict(saved.state_dict())
        assert same_weights(saved, loaded)


def test_a_cutoff_that_passed_through_float32_is_the_same():
    saved, loaded = atoms(cutoff=torch.tensor(4.1).item()), atoms(cutoff=4.1)
    loaded.load_state_dict(saved.state_dict())
    assert same_weights(saved, loaded)
