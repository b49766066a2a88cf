"""Pickles name a class by its module, and those that hold a `PointIndex` name this one."""

from gpulab.layers.ball_query.point_index import PointIndex

__all__ = ["PointIndex"]
