"""Act when a module has been imported, without being the one to import it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from lastuse.support.patching import patch_for_good


def after_import(name: str, action: Callable[[], None]) -> None:
    """Run `action` once the package `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that leaves the finding to Python, and follows the loader's work with the action."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_then_act(module: ModuleType) -> None:
            load(module)
            sys.meta_path.remove(self)
            self._action()

        patch_for_good(spec.loader, "exec_module", load_then_act)
        return spec
