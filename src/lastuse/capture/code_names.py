"""The globals, attributes and imports that a piece of Python code names, read from its bytecode."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from typing import Any, NamedTuple


class Mentions(NamedTuple):
    """The names in a piece of code, and in the code that is nested in it."""

    globals: frozenset[str]
    attributes: frozenset[str]  # text counts too, since it may be given to `getattr`
    imports: frozenset[str]  # with a leading dot for each level of a relative one

    def imported(self, namespace: Mapping[str, Any]) -> dict[str, types.ModuleType]:
        """The imported modules that have been loaded, and their packages. `namespace` has the globals."""
        names = set()
        for name in self.imports:
            with suppress(ImportError):
                full = resolve_name(name, namespace.get("__package__"))
                names |= {full, full.partition(".")[0]}
        return {name: sys.modules[name] for name in sorted(names & sys.modules.keys())}


@lru_cache(maxsize=1 << 11)
def mentions(code: types.CodeType) -> Mentions:
    """Collect the names that `code` may read."""
    found = list(dis.get_instructions(code))
    texts = {item for item in code.co_consts if type(item) is str and item.replace(".", "").isidentifier()}
    names = {item.argval for item in found if item.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {item.argval for item in found if item.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM"))}
    steps = [item for item in found if item.opname != "EXTENDED_ARG"]
    imports = {
        "." * level.argval + item.argval
        for level, item in zip(steps, steps[2:], strict=False)
        if item.opname == "IMPORT_NAME"
    }
    if "__import__" in names or attributes & {"import_module", "modules"} or "import_module" in names:
        imports |= texts
    attributes |= texts | {part for name in imports for part in name.split(".")}
    for nested in map(mentions, (item for item in code.co_consts if type(item) is types.CodeType)):
        names |= nested.globals
        attributes |= nested.attributes
        imports |= nested.imports
    return Mentions(frozenset(names), frozenset(attributes), frozenset(imports))
