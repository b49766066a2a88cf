"""The modules that the lessons of release 0.1.0 import, so that a reader's copies of those lessons still find them."""

import importlib
import sys

MOVED_TO = {
    "plots": "show.plots",
    "flow": "data.flow",
    "geometry": "data.geometry",
    "partition": "data.partition",
    "published": "data.published",
    "structures": "data.structures",
}


def keep_old_paths() -> None:
    for old, new in MOVED_TO.items():
        module = sys.modules[f"gpulab.workbook.{old}"] = importlib.import_module(f"gpulab.workbook.{new}")
        setattr(sys.modules["gpulab.workbook"], old, module)
