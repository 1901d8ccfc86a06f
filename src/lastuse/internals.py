"""Torch's private names, which it does not promise to keep. The rest of lastuse reaches them through here."""

from __future__ import annotations

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._C._dynamo.guards import TensorGuards
from torch._C._profiler import _EventType as EventType
from torch._dispatch.python import enable_python_dispatcher
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.fx.experimental import _config as symbolic_config
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

__all__ = [
    "DataDependentOutputException",
    "DisableTorchFunction",
    "DispatchKey",
    "DispatchKeySet",
    "EventType",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "TensorGuards",
    "TorchDispatchMode",
    "dispatch_modes",
    "enable_python_dispatcher",
    "no_dispatch",
    "no_modes",
    "pytree",
    "symbolic_config",
]

_C: Any = torch._C
_Fake = TypeVar("_Fake", bound=FakeTensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OVERRIDES = torch.library.Library("aten", "IMPL")
_TRACERS = [getattr(_C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]

# Autograd and autocast.
below_autograd = _C._AutoDispatchBelowAutograd
untracked = _C._AutoDispatchBelowADInplaceOrView  # kernels record no history, views or versions
no_autocast = _C._DisableAutocast
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
running_backward_id: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
will_execute: Callable[[Any], bool] = _C._will_engine_execute_node
running_autograd_node = _C._current_autograd_node
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr

# The dispatcher and the stacks of modes.
excluded_keys: Callable[[], DispatchKeySet] = _C._dispatch_tls_local_exclude_set
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
push_function_mode, pop_function_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
push_dispatch_mode, pop_dispatch_mode = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack
takes_numbers_as_tensors: Callable[[str], bool] = _C._should_allow_numbers_as_tensors
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled

# Private attributes. An `attrgetter` reads one without a Python frame, so it suits hot paths.
schema_of: Callable[[OpOverload], Any] = attrgetter("_schema")
kernel_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")  # the operator without its Python wrapper
short_name_of: Callable[[OpOverload], str] = attrgetter("_opname")  # `add` for `aten.add.Tensor`
overload_name_of: Callable[[OpOverload], str] = attrgetter("_overloadname")  # `Tensor` for the same
qualified_name_of: Callable[[OpOverloadPacket], str] = attrgetter("_qualified_op_name")  # `aten::add`
body_address: Callable[[Any], int] = attrgetter("_cdata")  # of the C++ object behind a storage or a tensor
base_of: Callable[[torch.Tensor], Any] = attrgetter("_base")  # None unless it is a view
has_python_dispatch: Callable[[torch.Tensor], bool] = attrgetter("_python_dispatch")
gradient_hook_table: Callable[[torch.Tensor], Any] = attrgetter("_backward_hooks")  # None before any hook
tensor_holders: Callable[[torch.Tensor], int] = methodcaller("_use_count")
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")  # of an autograd node
function_class_of: Callable[[Any], Any] = attrgetter("_forward_cls")  # of a custom function's node

# A module's tables, by their keys in its `__dict__`.
REGISTRIES = PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
parameters_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter(PARAMETERS)
buffers_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter(BUFFERS)
submodules_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter(SUBMODULES)
unsaved_buffers_of: Callable[[torch.nn.Module], set[str]] = attrgetter(UNSAVED_BUFFERS)
MODULE_CONVERT = "_apply"  # the method behind `to`, `float` and the like
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__  # runs a module's hooks and its forward

# The tables of the hooks that every module, and every optimizer, runs.
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
GLOBAL_STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks

# Other names that are looked up or compared.
IS_PARAMETER = "_is_param"  # the attribute that makes a tensor subclass count as a `Parameter`
COO_PARTS = ("_indices", "_values")  # the methods that give a sparse tensor's parts, coalesced or not
TYPED_STORAGE, TO_DLPACK = "_typed_storage", "_to_dlpack"  # two ways to a tensor's memory
SAVED_PREFIX = "_raw_saved_"  # starts the attributes in which an autograd node shows what it saved
CHECKPOINT_INPUTS_NODE = "_NoopSaveInputsBackward"  # torch 2.11's, whose tensors other nodes' backward reads
CUSTOM_OP_OVERLOAD = "_opoverload"  # the operator of a `torch.library.custom_op`
WRAPPED_BY_SCHEDULER = "_wrapped_by_lr_sched"  # marks the `step` that a scheduler puts on an optimizer
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"

# Tensor subclasses.
make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
is_functional: Callable[[torch.Tensor], bool] = torch._is_functional_tensor
storage_holders: Callable[[int], int] = _C._storage_Use_Count  # by a `storage_id`
share_storage = torch._functionalize_unsafe_set  # the first tensor keeps its sizes
TensorBase = _C.TensorBase
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
check = torch._check
version_getter = torch.Tensor._version.__get__  # type: ignore[attr-defined]

grouped_mm = torch._grouped_mm
CUSTOM_FUNCTION_CALL = "custom_function_call"  # the operator that takes a custom function through `vmap`

CLAMPS_SLICES = torch.__version__ >= "2.13"  # before, a fake slice to a variable end has an unknown size

# Functions that a capture stands in for, each as its owner and its name.
_APPLIES_NATIVELY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
CUSTOM_FUNCTION_APPLY = (
    torch.autograd.Function if _APPLIES_NATIVELY else torch.autograd.function._SingleLevelFunction,
    "apply",
)
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
DETECT_CAUSAL_MASK = (torch.nn.modules.transformer, "_detect_is_causal_mask")


def dynamo_callback() -> tuple[Any, str]:
    """The function that says what compiles the frames of a function from `torch.compile`."""
    from torch._dynamo import eval_frame

    return eval_frame, "_callback_from_stance"


@cache
def compiled_call_code() -> CodeType | None:
    """The code of the wrapper that `torch.compile` puts around a function."""
    from torch._dynamo import eval_frame

    nested = eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    return next((item for item in nested if getattr(item, "co_name", None) == "compile_wrapper"), None)


def is_caching_parametrizations() -> bool:
    """Whether this is inside `parametrize.cached()`."""
    return bool(torch.nn.utils.parametrize._cache_enabled)


def run_backward(results: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Run `torch.autograd.grad` past any function mode, with None for an input that is not used."""
    found: tuple[Any, ...] = torch.autograd.graph._engine_run_backward(
        tuple(results), tuple(gradients), False, False, tuple(inputs), True, accumulate_grad=False
    )
    return found


def saved_tensor_hooks() -> tuple[Callable[..., Any], ...]:
    """The innermost pair of hooks for what autograd saves, or none."""
    return _C._autograd._top_saved_tensors_default_hooks(True) or ()


def is_in_checkpoint() -> bool:
    """Whether a `checkpoint` is numbering what autograd saves, in its first run or in its second."""
    hooks = saved_tensor_hooks()
    return bool(hooks) and getattr(hooks[0], "__module__", None) == torch.utils.checkpoint.__name__


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return bool(_C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for many tensors, under `vmap` or in a vectorised backward."""
    return bool(_C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Keep what autograd saves meanwhile from the hooks around it, such as those of a checkpoint."""
    stack = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The table of `register_hook`, which autograd reads each time."""
    return tensor._backward_hooks or {}


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether a hook waits for the tensor's gradient, before it is accumulated or after."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def step_hooks(optimizer: Any) -> tuple[OrderedDict[int, Any], OrderedDict[int, Any]]:
    """An optimizer's own hooks before its step and after it, in the order in which they run."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def script_attributes(module: torch.ScriptModule) -> list[tuple[str, Any]]:
    """The attributes of a scripted module and of its submodules, by their paths."""
    return list(_C._jit_debug_module_iterators(module)["named_attributes_r"])


def has_cuda_kernel(name: str) -> bool:
    """Whether an operator has a kernel for CUDA. `name` is as in `aten::mm.dtype`."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"))


def can_watch_gpu_blocks() -> bool:
    """Whether `watching_gpu_blocks` would work now.

    A thread has one profiler at a time, and only torch's own allocator reports to it.
    """
    has_profiler = hasattr(torch.autograd, "_enable_profiler_legacy")
    return has_profiler and not is_profiling() and torch.cuda.get_allocator_backend() == "native"


@contextmanager
def watching_gpu_blocks() -> Iterator[list[int]]:
    """List the bytes of each GPU block that this thread takes inside the block, and negated, that it frees.

    Torch's older profiler serves here, since it belongs to one thread and takes microseconds to start.
    """
    profiler, changes = _C._profiler, list[int]()
    options = False, True, False, False, False  # of shapes, memory, stacks, FLOPs and modules
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *options, profiler._ExperimentalConfig())
    _C._autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = _C._autograd._disable_profiler_legacy()  # autograd's too, while it works for this one
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: event.start_us())
    changes += filter(None, (event.cuda_memory_usage() for event in events))


def is_only_holder(tensor: Any) -> bool:
    """Whether nothing in C++ has the tensor's body, or hooks into it."""
    return tensor._use_count() == 1 and not has_gradient_hooks(tensor)


def swap_bodies(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange the C++ bodies and the classes of two tensors.

    Unlike `swap_tensors`, it allows weak references, and leaves each object its attributes.
    """
    first.__class__, second.__class__ = type(second), type(first)
    _C._swap_tensor_impl(first, second)


def watch_data_assignments(watcher: Callable[[torch.Tensor], None]) -> None:
    """From now on, show `watcher` the subclass in `plain.data = subclass`, of which neither is told."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: torch.Tensor, value: torch.Tensor) -> Any:
        if not _C._dispatch_keys(target).has(DispatchKey.Python):
            watcher(value)
        return call_composite(op, (target, value), {})

    _OVERRIDES.impl(op, is_compatible, "PythonTLSSnapshot")  # a key that only such subclasses have


def has_kernel(op: OpOverload, key: DispatchKey | None = None) -> bool:
    """Whether the dispatcher knows the operator, and with `key`, has a kernel of it for that key."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    return key is None or bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether the operator has no kernel of its own, and only calls others."""
    return has_kernel(op, DispatchKey.CompositeImplicitAutograd) and not has_kernel(op, DispatchKey.CPU)


def call_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Make the calls that eager makes for a composite operator."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Have a dispatch mode, from inside its own handler, see the calls that are made meanwhile."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@contextmanager
def popped(mode: TorchDispatchMode) -> Iterator[None]:
    """Keep the calls that are made meanwhile from a dispatch mode, as its own handler's are."""
    count = _C._len_torch_dispatch_stack()
    is_on = bool(count) and _C._get_dispatch_stack_at(count - 1) is mode
    if is_on:
        _C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        if is_on:
            _C._push_on_torch_dispatch_stack(mode)


def fake_like(cls: type[_Fake], template: FakeTensor) -> _Fake:
    """A new fake tensor with the geometry of `template`, made without any arithmetic on its sizes."""
    device = template.fake_device
    with no_dispatch(), untracked():  # or it would share the template's count of changes
        made: _Fake = torch.Tensor._make_subclass(
            cls, template, False, dispatch_device=True, device_for_backend_keys=device
        )
    made.__dict__.update(_fake_device=device, fake_device=device, fake_mode=template.fake_mode)
    return made


def storage_id(tensor: torch.Tensor) -> int:
    """The address of a tensor's storage object, which its views share."""
    return int(tensor.untyped_storage()._cdata)


def tensor_of_symbols(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`torch.tensor` for data with symbolic numbers, which its usual form would fix."""
    made: torch.Tensor = torch._refs.tensor(*args, **kwargs)
    return made


def symbol_source(name: str) -> Any:
    """Make the source that a shape environment wants for a new symbol."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def function_modes() -> list[Any]:
    """The torch function modes of this thread, the innermost last."""
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def is_tracing() -> bool:
    """Whether operators are being recorded or simulated, so that they say nothing about memory."""
    modes = _TRACERS if _C._len_torch_dispatch_stack() else ()
    return _C._is_tracing() or any(_C._get_dispatch_mode(key) is not None for key in modes)


def is_observed() -> bool:
    """Whether a compiler, a tracer or a dispatch mode such as a counter of FLOPs wants each operator."""
    return torch.compiler.is_compiling() or _C._is_tracing() or _C._len_torch_dispatch_stack() > 0


def free_after_fork(lock: Any) -> None:
    """In a forked child, free an `RLock` that another thread of the parent was holding."""
    if not lock._is_owned():
        lock._at_fork_reinit()


def never_compiled(function: _Function) -> _Function:
    """Keep `torch.compile` out of this function and its callees, without importing the compiler."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def excluding(keys: DispatchKeySet) -> AbstractContextManager[object]:
    """Have the dispatcher skip just these keys inside the block."""
    guard: AbstractContextManager[object] = _C._ForceDispatchKeyGuard(
        _C._dispatch_tls_local_include_set(), keys
    )
    return guard


def runs_on(op: OpOverload, device_type: str) -> bool:
    """Whether the operator has a kernel for this kind of device."""
    return bool(
        _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), _C._dispatch_key_for_device(device_type))
    )


def python_backend(op: OpOverload, tensors: Iterable[torch.Tensor]) -> DispatchKey | None:
    """The dispatch key of the kernel that a call runs, if that kernel is written in Python."""
    keys = DispatchKeySet(DispatchKey.Undefined)
    for tensor in tensors:
        keys |= _C._dispatch_keys(tensor)
    backend = (keys & _C._dispatch_keyset_full_after(DispatchKey.BackendSelect)).highestPriorityTypeId()
    if backend == DispatchKey.Undefined:
        return None
    for key in (backend.name, "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"):
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return backend if f"{op.name().replace('::', '/')}/{key}" in torch.library._impls else None
    return None


def defining_module(op: OpOverload) -> str | None:
    """The Python module that has made an operator with `torch.library.custom_op`, or None."""
    definition = OPDEFS.get(op.name())
    return definition and definition._init_fn.__module__


class KernelSwitches(NamedTuple):
    """The switches that choose among kernels. The public getters are too slow to ask on every call."""

    deterministic: bool
    mkldnn: bool
    attention_kernels: tuple[bool, ...]  # which are switched on
    cudnn: tuple[bool, ...]
    float32_precisions: tuple[str, ...]  # whether products, convolutions and recurrences may use TF32
    half_accumulation: bool  # cuBLAS may add up a product in half precision


def kernel_switches() -> KernelSwitches:
    """Read the switches as they are now."""
    precision = _C._get_fp32_precision_getter
    return KernelSwitches(
        _C._get_deterministic_algorithms(),
        _C._get_mkldnn_enabled(),
        (
            _C._get_flash_sdp_enabled(),
            _C._get_mem_efficient_sdp_enabled(),
            _C._get_cudnn_sdp_enabled(),
            _C._get_math_sdp_enabled(),
        ),
        (_C._get_cudnn_enabled(), _C._get_cudnn_benchmark(), _C._get_cudnn_deterministic()),
        (precision("cuda", "matmul"), precision("cuda", "conv"), precision("cuda", "rnn")),
        _C._get_cublas_allow_fp16_accumulation(),
    )


class AotAutograd(NamedTuple):
    """The parts of the compiler on which a backend for `torch.compile` stands."""

    backend: Callable[..., Any]
    default_partition: Callable[..., Any]
    split: Callable[..., Any]  # a joint graph into forward and backward
    is_input: Callable[[Any], bool]  # a node, of forward


@cache
def aot_autograd() -> AotAutograd:
    """Import those parts of the compiler. That takes seconds, so it waits until they are needed."""
    from torch._dynamo.backends import common
    from torch._functorch import partitioners as parts

    return AotAutograd(
        common.aot_autograd, parts.default_partition, parts._extract_fwd_bwd_modules, parts._is_primal
    )


# The methods that open a file for writing from C++, each as its owner and its name.
NATIVE_FILE_WRITERS = (
    (_C.PyTorchFileWriter, "__init__"),
    (_C.ScriptModule, "save"),
    (_C.ScriptFunction, "save"),
)


def version_of(tensor: torch.Tensor) -> int:
    """A tensor's version counter, which each write in place raises. It is 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set a tensor's version counter."""
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


UPDATE_RECURRENT_WEIGHTS = (torch.nn.RNNBase, "_update_flat_weights")


def list_recurrent_weights(layer: torch.nn.RNNBase) -> None:
    """Renew a layer's list of its weights, without the weak references that no program could make."""
    weights: list[Any] = [getattr(layer, name, None) for name in layer._flat_weights_names]
    if list(map(id, weights)) != list(map(id, layer._flat_weights)):
        layer._flat_weights = weights


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` once the backward that is running has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nodes_asked_for() -> list[Any]:
    """The autograd nodes of the `inputs` of each `grad` and `backward` that is running, in any thread.

    The engine only tells whether there are any. Which they are shows in the arguments that it was given.
    """
    if torch.autograd._is_checkpoint_valid():
        return []
    code = torch.autograd.graph._engine_run_backward.__code__
    inputs = [  # one expression, since a frame that a variable of its own holds is a cycle
        item
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_code is code
        for item in frame.f_locals["args"][3]
    ]
    return [item.grad_fn if isinstance(item, torch.Tensor) else item.node for item in inputs]


def has_node_hooks(node: Any) -> bool:
    """Whether `register_prehook` or `register_hook` has left a hook on an autograd node."""
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def open_gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The table in which `register_hook` will put its hooks. They go on working if the tensor dies."""
    tensor.register_hook(print).remove()
    table = tensor._backward_hooks
    assert table is not None
    return table


@contextmanager
def outside_vmap() -> Iterator[None]:
    """Leave `vmap` and a vectorised backward for a while. Both refuse random draws."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    vectorised = DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    with temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(vectorised):
        yield


# What keeps the activations inside `torch.utils.checkpoint` from being saved, as its owner and its name.
CHECKPOINT_HOOKS = (torch.utils.checkpoint, "_checkpoint_hook")
