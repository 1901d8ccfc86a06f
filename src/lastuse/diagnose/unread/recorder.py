"""Finding each new autograd node as the forward pass makes it, and noting what it saves."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from lastuse.diagnose.observer import Observer
from lastuse.diagnose.tensors import (
    Node,
    SavedValue,
    is_function,
    next_nodes,
    node_of,
    saved_by,
    storage_of,
    tensors_in,
)
from lastuse.diagnose.unread.evidence import Owner, Site
from lastuse.diagnose.unread.ledger import Role, SaveLedger, role_of
from lastuse.diagnose.unread.nodes import NodeRecord
from lastuse.diagnose.unread.operators import OperatorAudit
from lastuse.diagnose.unread.reads import ReadTracker, by_name, is_custom, is_watching, storage_keys
from lastuse.internals import (
    CHECKPOINT_INPUTS_NODE,
    DisableTorchFunction,
    OpOverloadPacket,
    base_of,
    body_address,
    function_class_of,
    function_modes,
    next_sequence_number,
    running_backward_id,
    sequence_number_of,
)
from lastuse.support.user_code import user_line

# The key, in a node's metadata, of its recorder and its record.
METADATA_KEY = "lastuse.audit"
# How the Function behind a custom operator's `register_autograd` is named.
GENERATED_PREFIX = "GeneratedBackwardFor_"

# Under a dispatch mode these nodes use other formulas, which round differently.
_UNWATCHED_NODES = frozenset(
    {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
    | {"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"}
)
# These nodes do not show what they save.
_OPAQUE_NODES = frozenset({"CopySlices", "CppFunction"})


class NodeRecorder(Observer):
    """The observer that gives each new autograd node a record of what it saves."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = SaveLedger()
        self._operators = OperatorAudit(self.ledger.evidence)
        self._records: weakref.WeakSet[NodeRecord] = weakref.WeakSet()
        self._first_node = {threading.get_ident(): next_sequence_number()}

    @staticmethod
    def innermost() -> NodeRecorder | None:
        """The recorder of this thread's innermost audit, or None."""
        return next((mode for mode in reversed(function_modes()) if isinstance(mode, NodeRecorder)), None)

    def observe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call, and record the nodes that it has made."""
        if is_custom(function):
            with nullcontext() if is_watching() else ReadTracker((), self._operators.run).operators:
                result = function(*args, **kwargs)
            self.record(result, _operator_arguments(function, args, kwargs))
        else:
            result = function(*args, **kwargs)
            self.record(result, {"": (args, kwargs)})
        return result

    def record(self, result: object, arguments: Mapping[str, object]) -> None:
        """Note the nodes between one call's result and the nodes that are known already."""
        self.ledger.clock += 1
        with DisableTorchFunction():
            call = None
            for node in self._new_nodes(result):
                call = call or _ForwardCall(result, arguments)
                node.metadata[METADATA_KEY] = (self, self._record_node(node, call))

    def close(self) -> None:
        """Stop recording, and settle all that is still saved."""
        self.paused = True
        self.ledger.close()
        for record in list(self._records):
            record.close()

    def _new_nodes(self, result: object) -> Iterator[Node]:
        first = self._first_node.get(threading.get_ident(), 0)
        stack: list[Node] = [node_of(tensor) for tensor in tensors_in(result)]
        while stack:
            node = stack.pop()
            following = [] if node is None else next_nodes(node)
            if following and sequence_number_of(node) >= first and METADATA_KEY not in node.metadata:
                yield node
                stack += following

    def _record_node(self, node: Node, call: _ForwardCall) -> NodeRecord | None:
        saved = list(saved_by(node))
        if type(node).__name__ == CHECKPOINT_INPUTS_NODE or not self._can_see(node, saved):
            return None
        name, owner, scope = _identify(node, call.source)
        watched = owner is Owner.FUNCTION or not (is_function(node) or name in _UNWATCHED_NODES)
        kept = list(_kept_tensors(node, saved, call))
        if not kept and not is_function(node):
            return None
        record = NodeRecord(name, self.ledger, self._operators.run, watched and bool(kept))
        for label, tensor, freed_by_backward in kept:
            site = Site(f"{name}.{label}", call.source, owner, f"{scope}.{label}")
            record.add(site, tensor, call.role_of(tensor), freed_by_backward)
        if not is_function(node):
            record.hook_into(node)
        self._records.add(record)
        return record

    def _can_see(self, node: Node, saved: list[SavedValue]) -> bool:
        """A hook that packs no tensor keeps none here, and unpacking may recompute, so it is left alone."""
        unseen = self.ledger.evidence.unseen
        hooked = [item for item in saved if item.unpack_hook is not None]
        if hooked and running_backward_id() != -1:
            return False  # a recomputation, whose graph is not meant to run
        if type(node).__name__ in _OPAQUE_NODES:
            unseen["what is saved by in-place changes of views and by C++ Functions"] += 1
        elif not all(storage_keys(item.value) for item in hooked):
            unseen["tensors saved under torch.utils.checkpoint or another hook that packs them away"] += 1
        else:
            return True
        return False


class _ForwardCall:
    """The call that made some nodes: its line, and which tensors went in and came out."""

    def __init__(self, result: object, arguments: Mapping[str, object]) -> None:
        self.source = user_line()
        self._names: dict[object, str] = {}
        self._roles: dict[int, Role] = {}
        for name, value in [*arguments.items(), ("result", result)]:
            for tensor in tensors_in(value):
                self._names.setdefault(_identity(tensor), name)
                self._roles.update(dict.fromkeys(storage_keys(tensor), role_of(tensor, Role.INPUT)))

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(_identity(tensor))

    def role_of(self, tensor: Tensor) -> Role:
        known = (self._roles.get(key, Role.INTERNAL) for key in storage_keys(tensor))
        return role_of(tensor, max(known, default=Role.INTERNAL))


def _identity(tensor: Tensor) -> object:
    """Equal for a tensor and the detached copy of it that a node or a hook keeps."""
    storage = storage_of(tensor)
    return (
        id(tensor)
        if storage is None or tensor.is_nested
        else (body_address(storage), tensor.storage_offset(), tensor.shape)
    )


def _identify(node: Node, source: str) -> tuple[str, Owner, str]:
    """The node's name, whose code it is, and which calls count as calls of the same thing."""
    if not is_function(node):
        name = type(node).__name__
        # A frozen convolution reads less than a trained one, even on the same line.
        needed = [following is not None for following in next_nodes(node)]
        return name, Owner.TORCH, f"{name} {source} {needed}"
    function = function_class_of(node)
    is_torchs = function.__module__.startswith("torch.") and not function.__name__.startswith(
        GENERATED_PREFIX
    )
    name = function.__name__.removeprefix(GENERATED_PREFIX)
    return (
        name,
        Owner.TORCH if is_torchs else Owner.FUNCTION,
        f"{function.__module__}.{function.__qualname__}",
    )


def _kept_tensors(
    node: Node, saved: list[SavedValue], call: _ForwardCall
) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor with its label, and whether a backward pass releases it."""
    for item in saved:
        for tensor in tensors_in(item.value):
            if is_function(node):
                yield call.name_of(tensor) or item.name, tensor, True
            elif tensor.dim() and not isinstance(
                tensor if base_of(tensor) is None else base_of(tensor), Parameter
            ):
                yield item.name, tensor, True
    if is_function(node):
        for attribute, value in vars(node).items():
            for tensor in tensors_in(value):
                yield f"ctx.{attribute}", tensor, False


def _operator_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, object]:
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) != 1:
            return {"": (args, kwargs)}
        op = getattr(op, overloads[0])
    return by_name(op, args, kwargs)
