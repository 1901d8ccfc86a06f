"""Get the plan for a program: from the disk if some process has made it before, and else from the planner.

The key is all that the planner is given, with the machine and lastuse's own source, so no entry can be stale.
A plan has the results of its probes in it. It is read as a saved one is: parsed, checked and verified.
"""

from __future__ import annotations

import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from lastuse.errors import BudgetError
from lastuse.ir.devices import HOST_SPACE, bounded_spaces
from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.sizes import Sizes
from lastuse.jit.as_json.plans import decode_plan, encode_plan, machine
from lastuse.jit.as_json.programs import decode_function, defined, encode_function, refusal
from lastuse.ops import registry
from lastuse.ops.table import TorchOperators
from lastuse.plan.options import Options
from lastuse.plan.plan import Context, Plan
from lastuse.plan.planner import make_plan
from lastuse.plan.trace import trace
from lastuse.support.build import cache_directory
from lastuse.support.file_cache import FileCache
from lastuse.support.progress import waiting

_log = logging.getLogger(__name__)

MOST_BYTES = 128 << 20
WORTH_KEEPING_SECONDS = 0.05
_OWN_NAMESPACES = ("aten.", "prims.", "py.", "lastuse.")  # another operator may change unseen
_LIBRARY_VARIABLES = ("MKL_", "ONEDNN_", "DNNL_", "ATEN_", "TORCH_MKLDNN_", "LASTUSE_CXXFLAGS")


@dataclass(frozen=True)
class Request:
    """All the inputs of the planner."""

    function: Function
    sizes: Sizes
    options: Options
    context: Context
    ones: tuple[Var, ...]  # the inputs known to hold nothing but ones
    trained: frozenset[Var]
    measure: bool

    def operators(self) -> TorchOperators:
        """Make the table of operators that the planner asks."""
        return TorchOperators(self.measure, self.trained, self.options.disk)


def plan_for(request: Request, runs_kernels: bool = False) -> Plan:
    """Read a plan from the disk, or else make it.

    With `runs_kernels` each kernel has run by the end, so that what its library keeps can be measured.
    """
    with waiting("planning"):
        disk = _disk() if _can_keep(request.function) else None
        if disk is None:
            return _made(request)
        key = _key(request)
        found = _read(disk, key, request)
        if found is None:
            return _made_and_kept(request, disk, key)
        _log.info("found on disk")
        if isinstance(found, BudgetError):
            raise found
        if runs_kernels:
            operators = request.operators()
            operators.bound(found.function.body, found.layout.peak_bytes)
            trace(found.function, operators, found.sizes)
        return found


def _disk() -> FileCache | None:
    folder = os.environ.get("LASTUSE_PLAN_CACHE")
    return None if folder == "0" else FileCache(Path(folder or cache_directory() / "plans"), MOST_BYTES)


def _can_keep(function: Function) -> bool:
    """What a GPU's kernels allocate also depends on the memory that is free."""
    ops = list(function.body.walk())
    is_known = all(op.name.startswith(_OWN_NAMESPACES) for op in ops if op.is_kernel)
    return is_known and bounded_spaces(ops) == {HOST_SPACE} and not refusal(function)


def _made(request: Request) -> Plan:
    return make_plan(
        request.function, request.sizes, request.operators(), request.options, request.context, request.ones
    )


def _made_and_kept(request: Request, disk: FileCache, key: str) -> Plan:
    start = time.perf_counter()
    try:
        plan = _made(request)
    except BudgetError as error:
        if time.perf_counter() - start >= WORTH_KEEPING_SECONDS:
            disk.put(key, json.dumps({"refusal": [str(error), error.smallest]}).encode())
        raise
    if time.perf_counter() - start >= WORTH_KEEPING_SECONDS and not refusal(plan.function):
        block = plan.constant_program
        constants = block and encode_function(Function("main", block, frozenset(block.params)))
        disk.put(key, json.dumps({"plan": encode_plan(plan), "constants": constants}).encode())
    return plan


def _read(disk: FileCache, key: str, request: Request) -> Plan | BudgetError | None:
    """Whatever is wrong with an entry, planning afresh mends it."""
    with suppress(Exception):
        if (text := disk.get(key)) is not None:
            return _decoded(json.loads(text), request)
    return None


def _decoded(data: dict[str, Any], request: Request) -> Plan | BudgetError:
    if "refusal" in data:
        message, smallest = data["refusal"]
        return BudgetError(str(message), int(smallest))
    params = request.function.body.params
    constants: Block | None = data["constants"] and decode_function(data["constants"], params).body
    function = decode_function(
        data["plan"]["function"], (*params, *(constants.returned if constants else ()))
    )
    plan = decode_plan(data["plan"], function, defined(function.body))
    return replace(plan, constant_program=constants, context=replace(request.context, recording=None))


def _key(request: Request) -> str:
    function, options, recording = request.function, request.options, request.context.recording
    position = {var: at for at, var in enumerate(function.body.params)}.__getitem__
    parts = [
        encode_function(function),
        sorted(request.sizes.items()),
        replace(
            options,
            frozen=options.frozen and tuple(map(position, options.frozen)),  # type: ignore[arg-type]
            stored=tuple((position(var), stored) for var, stored in options.stored),  # type: ignore[misc]
        ),
        sorted(map(position, request.ones)),
        sorted(map(position, request.trained)),
        request.measure,
        registry.declarations_text(),
        machine(),
        sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_VARIABLES)),
        _source_digest(),
    ]
    if recording is not None:
        block = recording.block
        parts += [
            recording.gradients,
            recording.update_bytes,
            [recording.held.get(var) for var in defined(block)],
        ]
        parts.append(block is function.body or encode_function(Function("main", block)))
    return repr(parts)


@cache
def _source_digest() -> str:
    root, digest = Path(__file__).parents[1], sha256()
    for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".cpp", ".h")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
