"""Set up the libraries that ours are timed beside, any of which may be missing or broken."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from gpulab.workbook.measure.out_of_memory import is_out_of_memory

TIMM_PARTS = {  # all that PhysicsNeMo 2.3 takes from timm
    "timm.layers": ("RmsNorm", "to_2tuple"),
    "timm.layers.attention": ("Attention",),
    "timm.models.swin_transformer": ("SwinTransformerStage",),
}


def if_available(prepare: Callable[..., Callable[[], object] | str]) -> Callable[..., Callable[[], object] | str]:
    """A peer that is missing or broken becomes the reason why, and the rest still runs."""

    @functools.wraps(prepare)
    def guarded(*args: object, **kwargs: object) -> Callable[[], object] | str:
        try:
            return prepare(*args, **kwargs)
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {error}"

    return guarded


def needs_timm(*args: object, **kwargs: object) -> NoReturn:
    raise ImportError("this part of PhysicsNeMo needs timm, which could not be imported")


def import_physicsnemo(name: str) -> ModuleType:
    """PhysicsNeMo imports timm for its vision models, and its search uses none of them. Where timm is missing or
    broken, stand-ins take its place for the length of this import."""
    stand_ins: dict[str, Any] = {}
    try:
        importlib.import_module("timm")
    except Exception:  # such as beside a torchvision that does not match torch
        stand_ins = {part: SimpleNamespace(**dict.fromkeys(names, needs_timm)) for part, names in TIMM_PARTS.items()}
    added = [part for part, stand_in in stand_ins.items() if sys.modules.setdefault(part, stand_in) is stand_in]
    try:
        return importlib.import_module(name)
    finally:
        for part in added:
            del sys.modules[part]
