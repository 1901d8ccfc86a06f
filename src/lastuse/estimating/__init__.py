"""Estimates of whether a model will fit, made without running a kernel or allocating the model's memory."""

from lastuse.estimating.question import estimate

__all__ = ["estimate"]
