"""The names under which pickles from release 0.1.0 look for the stand-ins of `forward`."""

from lastuse.compiled.forwards import PlannedCall, PlannedForward, _PlannedPart
from lastuse.compiled.group import Group

__all__ = ["Group", "PlannedCall", "PlannedForward", "_PlannedPart"]
