"""Fast, exact layers for scientific ML, and a workbook that teaches how they work."""

from gpulab.layers.layer_norm import LayerNorm
from gpulab.layers.layer_norm.convert import replace_layer_norms

__version__ = "0.3.0"
__all__ = [
    "BallQuery",
    "LayerNorm",
    "NeighborList",
    "PointIndex",
    "ball_pairs",
    "ball_query",
    "neighbor_list",
    "replace_layer_norms",
]

try:  # at once, and not on first use: a saved search loads only after these have registered the ops
    from gpulab.layers.ball_query import BallQuery, PointIndex, ball_pairs, ball_query
    from gpulab.layers.neighbor_list import NeighborList, neighbor_list
except ModuleNotFoundError as error:
    if error.name != "warp":
        raise

    # LayerNorm and MeshGraphNet work without Warp.
    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"gpulab.{name} needs Warp: pip install warp-lang")
        raise AttributeError(f"module 'gpulab' has no attribute {name!r}")
