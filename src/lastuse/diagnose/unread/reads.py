"""Watching a stretch of code to learn whether it reads some storages, takes their shape, or neither.

Operators are judged by the table in `lastuse.ops.shape_only`. Python code can also ask for a shape
or take a pointer, which a torch function mode sees, or call a native extension, which a profile hook
sees. Whatever cannot be judged counts as a read.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, GetSetDescriptorType
from typing import Any

import torch

from lastuse.diagnose.observer import Observer
from lastuse.diagnose.tensors import is_wrapper, storage_of, tensors_in
from lastuse.diagnose.unread.evidence import Use
from lastuse.diagnose.unread.layers import for_native_kernel
from lastuse.internals import (
    TO_DLPACK,
    TYPED_STORAGE,
    DisableTorchFunction,
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    body_address,
    dispatch_modes,
    never_compiled,
    pop_dispatch_mode,
    pop_function_mode,
    push_dispatch_mode,
    push_function_mode,
    qualified_name_of,
    schema_of,
)
from lastuse.ops.shape_only import DEVICES, shape_only_inputs
from lastuse.support.user_code import Origin, origin_of

# Runs a custom operator on behalf of a watch, and tells the watch how it used its inputs.
OperatorRunner = Callable[["ReadTracker", OpOverload, Sequence[Any], dict[str, Any]], Any]

_TORCH_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "mkldnn", "quantized", "inductor"})

# Functions that reach data without an operator, or with none but a view.
_RAW_READERS = frozenset(
    {"numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", TYPED_STORAGE}
    | {"tensor", "as_tensor", "asarray", "apply_", "map_", "map2_"}
    | {"__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "__set__"}
)
# Functions that, if they run no operator on a tensor, have taken only facts about it.
_FACT_READERS = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"}
    | {"dim_order", "get_device", "type", "result_type", "__len__", "__hash__", "is_same_size"}
    | {"is_contiguous", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_signed"}
    | {"new", "new_tensor", "to", "type_as", "view_as", "reshape_as", "expand_as"}
)


def is_custom(function: object) -> bool:
    """Whether a function is an operator from outside torch."""
    if isinstance(function, OpOverloadPacket):
        return qualified_name_of(function).partition("::")[0] not in _TORCH_NAMESPACES
    return isinstance(function, OpOverload) and function.namespace not in _TORCH_NAMESPACES


def is_watching() -> bool:
    """Whether this thread's operators are being shown to a `ReadTracker`."""
    return any(isinstance(mode, _OperatorWatcher) for mode in dispatch_modes())


def by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names in the operator's schema."""
    return {
        **dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)),
        **kwargs,
    }


def storage_keys(value: object) -> list[int]:
    """The key of the storage of each tensor in a value."""
    return [
        body_address(storage) for tensor in tensors_in(value) if (storage := storage_of(tensor)) is not None
    ]


class ReadTracker:
    """A record of the strongest use so far of each storage.

    `blind_spot` names what hid the truth, if anything.
    """

    def __init__(self, keys: Iterable[int], run_operator: OperatorRunner) -> None:
        self.uses = dict.fromkeys(keys, Use.NONE)
        self.blind_spot: str | None = None
        self.operators = _OperatorWatcher(self, run_operator)
        self.functions = _FunctionWatcher(self)
        self.sightings: Counter[int] = Counter()

    def note(self, keys: Iterable[int], use: Use) -> None:
        """Note a use of these storages, as far as they are watched."""
        for key in keys:
            if key in self.uses:
                self.uses[key] = max(self.uses[key], use)
                self.sightings[key] += 1

    def note_call(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        """Judge an operator by the table. A view reads nothing; what reads the view is judged later."""
        if op is torch.ops.aten.detach.default:  # autograd itself does this as it unpacks
            return
        shape_only = shape_only_inputs(op, arguments)
        for name, value in arguments.items():
            known = name in shape_only and all(t.device.type in DEVICES for t in tensors_in(value))
            viewed = op.is_view and op.namespace == "aten" and name == schema_of(op).arguments[0].name
            self.note(storage_keys(value), Use.SHAPE if known or viewed else Use.DATA)

    def note_result(self, result: object) -> None:
        """Count a returned storage as read, since whoever gets it may read it."""
        with DisableTorchFunction():
            self.note(storage_keys(result), Use.DATA)

    def use_of(self, key: int) -> Use:
        """The strongest use of a storage. After code that could not be seen, it counts as read."""
        return self.uses[key] if self.blind_spot is None else Use.DATA

    def start(self) -> None:
        """Start watching a built-in node. If that raises, autograd's engine restores both stacks of modes."""
        push_dispatch_mode(self.operators)
        push_function_mode(self.functions)

    def stop(self) -> None:
        """Undo `start`."""
        pop_function_mode()
        pop_dispatch_mode(None)

    @contextmanager
    def over_python(self) -> Iterator[None]:
        """Watch a block of Python code, with its calls of extension modules."""
        previous = sys.getprofile()
        ours = previous is None or isinstance(previous, _NativeCalls)
        with self.operators, self.functions:
            if ours:
                sys.setprofile(_NativeCalls(self, previous))
            try:
                yield
            finally:
                if ours:
                    sys.setprofile(previous)


class _OperatorWatcher(TorchDispatchMode):
    """The dispatch mode that shows operator calls to a `ReadTracker`."""

    supports_higher_order_operators = True

    def __init__(self, watch: ReadTracker, run_operator: OperatorRunner) -> None:
        super().__init__()
        self._watch = watch
        self._run_operator = run_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that without importing the compiler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            plain = isinstance(op, OpOverload) and not any(map(is_wrapper, tensors_in((args, kwargs))))
            if plain and not is_custom(op):
                self._watch.note_call(op, by_name(op, args, kwargs))
                with for_native_kernel():
                    return op(*args, **kwargs)
        if plain:
            return self._run_operator(self._watch, op, args, kwargs)
        self._watch.blind_spot = "a tensor subclass or a higher-order operator"
        with for_native_kernel():
            return op(*args, **kwargs)


class _FunctionWatcher(Observer):
    """The observer that shows calls of torch functions to a `ReadTracker`."""

    def __init__(self, watch: ReadTracker) -> None:
        super().__init__()
        self._watch = watch

    def observe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        watch = self._watch
        with DisableTorchFunction():
            before = {key: watch.sightings[key] for key in storage_keys((args, kwargs)) if key in watch.uses}
        result = function(*args, **kwargs)
        if before:
            with DisableTorchFunction():
                self._judge(function, before, storage_keys(result))
        return result

    def _judge(self, function: Any, sightings_before: dict[int, int], returned: list[int]) -> None:
        name = getattr(function, "__name__", "")
        is_getter = isinstance(getattr(function, "__self__", None), GetSetDescriptorType)
        for key, sightings in sightings_before.items():
            if name in _RAW_READERS:
                self._watch.note([key], Use.DATA)
            elif self._watch.sightings[key] == sightings:
                harmless = is_getter or name in _FACT_READERS or key in returned
                self._watch.note([key], Use.SHAPE if harmless else Use.DATA)


class _NativeCalls:
    """A profile hook that notices calls of extension modules, which can read any tensor unseen."""

    def __init__(self, watch: ReadTracker, outer: Any) -> None:
        self._watches: list[ReadTracker] = [watch, *(outer._watches if outer else ())]

    @never_compiled
    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        module = function.__module__ or type(function.__self__).__module__
        if issubclass(type(function.__self__), torch.Tensor | dict | list | tuple | set | str | type):
            return
        is_known = origin_of(module) is Origin.MACHINERY or module.startswith("numpy")
        if function.__name__ == TO_DLPACK or not is_known:
            for watch in self._watches:
                watch.blind_spot = f"the native function {module}.{function.__name__}"
