"""Lets one test import the libraries in requirements.txt, and hides them and their side effects from all others."""

import contextlib
import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from unittest import mock

import matplotlib
import torch._functorch.vmap
import warp

FOLDER = Path(sys.prefix, "peers")  # the Makefile puts them there
STAND_INS = Path(__file__).with_name("stand_ins")
# PhysicsNeMo imports timm for its vision models. The real one needs a torchvision that matches torch.
TIMM = ["timm", "timm.layers", "timm.layers.attention", "timm.models", "timm.models.swin_transformer"]

hidden = dict.fromkeys(TIMM, mock.MagicMock(__version__="1.0.30"))  # the peers' modules, between tests


def is_peer(package):
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "timm" or file.startswith((str(FOLDER), str(STAND_INS)))


def take_out_modules():
    packages = {name for name in list(sys.modules) if "." not in name and is_peer(name)}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}


@contextlib.contextmanager
def restoring(owner):
    """Puts back the attributes of a module or a class that were changed or deleted."""
    before = dict(vars(owner))
    try:
        yield
    finally:
        for name, value in before.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)


@contextlib.contextmanager
def peers_in_view():
    # These two look for optional packages when first imported, and remember what they found.
    importlib.import_module("torch_geometric")
    importlib.import_module("torch._dynamo")
    others = take_out_modules()
    sys.modules.update(hidden)
    with (
        # Last on the path, since MACE ships a package named `tests`.
        mock.patch.object(sys, "path", [*sys.path, str(FOLDER), str(STAND_INS)]),
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
        restoring(PathFinder),  # importlib_metadata puts its own finder on that list, and disables this one
        mock.patch.dict(os.environ),  # MACE turns off the safety check of torch.load
        matplotlib.rc_context(),  # MACE sets the font size
        mock.patch.object(warp.config, "log_level", warp.config.log_level),  # PhysicsNeMo sets it
        restoring(torch._functorch.vmap),  # tensordict replaces parts of it
    ):
        try:
            yield
        finally:
            hidden.update(take_out_modules())
            sys.modules.update(others)
