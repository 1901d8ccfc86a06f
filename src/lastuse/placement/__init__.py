"""Give offsets to buffers so that no two that are alive together share a byte."""

from lastuse.placement.buffers import Buffer, height, lower_bound
from lastuse.placement.checker import check
from lastuse.placement.solver import solve

__all__ = ["Buffer", "check", "height", "lower_bound", "solve"]
