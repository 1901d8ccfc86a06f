"""Keep the stand-ins for `forward` out of the copies and pickles in which they would be wrong.

A stand-in lies in its module's `__dict__`, so whatever copies that takes it along. There are three cases,
and no one hook sees them all:

- A shallow copy would get the original's stand-in, and so run the original. A deep copy or a pickle of an
  applied model must keep its own. Only `Module.__setstate__` can tell these apart.
- Under `lastuse exec` a pickle must open without lastuse, so `Module.__getstate__` leaves the stand-in out.
- Under `lastuse exec` the script may hold `model.forward` itself, or a class may have its own
  `__getstate__`. There `PlannedForward.__reduce__` gives the plain method.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from lastuse.internals import SUBMODULES, submodules_of
from lastuse.support.patching import patch_for_good


@functools.cache
def hide_from_shallow_copies() -> None:
    """From now on `copy.copy` of a module leaves out its stand-in."""
    set_state = nn.Module.__setstate__

    @functools.wraps(set_state)
    def set_own_state(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        if (stand_in := _stand_in_among(state)) is not None:
            owner = vars(stand_in).get("model", module)  # it has none yet while it is being unpickled
            if owner is not module and vars(owner).get(SUBMODULES) is submodules_of(module):
                _take_out(stand_in, vars(module))

    patch_for_good(nn.Module, "__setstate__", set_own_state)


def hide_from_pickles() -> None:
    """From now on a module's state leaves out a stand-in that `lastuse exec` has given it."""
    get_state = nn.Module.__getstate__

    @functools.wraps(get_state)
    def state_as_written(module: nn.Module) -> Any:
        state = get_state(module)
        stand_in = _stand_in_among(state)
        if stand_in is not None and stand_in.model is module and stand_in.group.settings.unasked:
            _take_out(stand_in, state)
        return state

    patch_for_good(nn.Module, "__getstate__", state_as_written)


def _stand_in_among(attributes: dict[str, Any]) -> Any:
    if "forward" not in attributes:
        return None
    from lastuse.compiled.forwards import PlannedForward  # late, since `lastuse exec` may never need it

    found = attributes["forward"]
    return found if issubclass(type(found), PlannedForward) else None


def _take_out(stand_in: Any, attributes: dict[str, Any]) -> None:
    del attributes["forward"]
    if stand_in.original is not None:
        attributes["forward"] = stand_in.original
