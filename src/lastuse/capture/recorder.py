"""The dispatch mode that turns each call of an operator into operations of the IR.

Arguments are given in full, by position where the schema allows. An in-place call has no result: what
follows names the tensor that it changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lastuse.capture.inference import Inferred, ShapeInference, check_layout
from lastuse.capture.literals import Literals
from lastuse.capture.normal_forms import record_call
from lastuse.capture.profiling import listener_paused
from lastuse.capture.scalars import Scalars
from lastuse.capture.sources import Line, Sources, running_line
from lastuse.capture.stand_ins import ABSENT, DEVICE, LEFT_BEHIND, Form, Lifetimes, StandIn, dispatches_itself
from lastuse.capture.symbols import SYMBOLIC, Translator
from lastuse.errors import CaptureError
from lastuse.internals import DisableTorchFunction, FakeTensor, OpOverload, TorchDispatchMode, popped
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Argument, Name, Op, Source, Var
from lastuse.ir.types import BOOL, FLOAT, INT, UNIT, Type
from lastuse.ops.resolve import name_of

_PLAIN = (type(None), bool, int, float, complex, str)
_FAILING = "check_errors cholesky inv inverse solve lu_factor lstsq svd eig eigh multinomial index"
# Their last result lists some columns of their first operand, a bound that their makers do not declare.
_PICKING_COLUMNS = ("bitsandbytes.int8_vectorwise_quant.default",)
_NUMBER_TYPES: dict[type, Type] = {
    **dict.fromkeys((bool, torch.SymBool), BOOL),
    **dict.fromkeys((int, torch.SymInt), INT),
    **dict.fromkeys((float, torch.SymFloat), FLOAT),
    type(None): UNIT,
}


class Recorder(TorchDispatchMode):
    """The operations of one capture so far. `constants` are the tensors that they read besides the inputs."""

    def __init__(self, environment: ShapeEnv, sources: Sources, meta_device: str) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._outermost = self.ops
        self.source = Source()
        self.environment, self.translator = environment, Translator(environment)
        self.inference = ShapeInference(environment, self.translator)
        self.scalars = Scalars(self.translator, self.builder)
        self.twins: list[tuple[torch.Tensor, torch.Tensor]] = []  # one was given the `.data` that it had
        self.literals, self.lifetimes = Literals(), Lifetimes(self.ops)
        self.stand_ins: dict[int, StandIn] = {}  # by the `id` of the real tensor
        self.constants: list[tuple[Var, torch.Tensor]] = []
        self.unswapped: dict[int, torch.Tensor] = {}  # real tensors that have reached an operator
        self.inputs: set[Var] = set()
        self.written: set[Var] = set()  # roots
        self.borrowed: dict[Var, torch.Tensor] = {}  # roots that are copies of memory which is not torch's
        self.failure: tuple[BaseException, Line] | None = None  # the first, with its line
        self.may_fix_sizes = False  # whether a kernel that asks for variable sizes as integers gets them
        self.answer_equal: Callable[..., bool] | None = None  # inside a kernel whose `equal` is a check
        self.checks: Counter[Source] = Counter()  # how many each line has made
        self.depth = 0  # of calls inside one another
        self.sources, self._meta_device = sources, meta_device
        self._default_dtype = torch.get_default_dtype()
        self._asserted: set[Any] = set()
        self._assertions = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is DEVICE:
            return args[0].fake_device
        if any(map(dispatches_itself, types)):
            return NotImplemented
        if op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        if self.depth:
            return record_call(self, op, args, kwargs or {})
        self.depth += 1
        try:
            with listener_paused(), DisableTorchFunction():
                self._begin_step()
                if _may_fail(op) and self.sources.is_inside_try():
                    raise CaptureError(f"the model would catch an error of {op}, which a planned call cannot")
                return record_call(self, op, args, kwargs or {})
        except Exception as error:
            self.note_failure(error)
            raise
        finally:
            self.depth -= 1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off already, and to turn it off for each call takes time."""
        return False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Prepare for a block that records something other than a call of an operator."""
        self.depth += 1
        try:
            with listener_paused(), DisableTorchFunction(), popped(self):
                self._begin_step()
                yield
        finally:
            self.depth -= 1

    def _begin_step(self) -> None:
        if torch.get_default_dtype() is not self._default_dtype:
            raise CaptureError("it changes torch's default dtype as it runs; pass dtype= instead")
        self.source = self.sources.current()
        self.assert_assumptions()

    def note_failure(self, error: BaseException) -> None:
        """Void the capture, even if the model catches the error: eager might not have failed."""
        self.failure = self.failure or (error, running_line())

    def note_unknown(self, error: Exception) -> None:
        """Note that a value which depends on data was asked for. A kernel may do without it; the model
        cannot.
        """
        if not self.depth:
            self.note_failure(error)

    @property
    def is_nested(self) -> bool:
        """Whether it is recording an arm of a `cond`, or the body of a loop."""
        return self.ops is not self._outermost

    def builder(self) -> Builder:
        """A builder that appends to the current block, at the current line."""
        return Builder(self.source, self.ops)

    def stand_in(self, form: Form, var: Var, root: Var | None = None) -> StandIn:
        """Make a stand-in for a variable, which is a view if it has a `root`."""
        return StandIn.of(form, var, root or var, self.lifetimes)

    def param(self, form: Form, var: Var) -> StandIn:
        """Make a stand-in for an input of the program."""
        made = self.stand_in(form, var)
        made.is_input = True
        self.inputs.add(var)
        return made

    def form_like(self, tensor: torch.Tensor) -> Form:
        """The form of a real tensor."""
        check_layout(tensor)
        geometry = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        form = self.inference.strided(*geometry, tensor.dtype, self.device_of(tensor))
        if tensor.is_conj():
            form = self.inference.form_of(form.template.conj())
        return self.inference.form_of(torch.ops.aten._neg_view(form.template)) if tensor.is_neg() else form

    def dense_form(self, tensor: StandIn) -> Form:
        """The form of a dense copy of a stand-in."""
        return self.inference.dense(tensor.shape, tensor.form.type.order, tensor.dtype, tensor.device)

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        """The device on which a real tensor is taken to be."""
        return torch.device(self._meta_device) if tensor.is_meta else tensor.device

    def swapped(self, item: Any, operands: list[StandIn]) -> Any:
        """Replace the real tensors in an argument by stand-ins, and append all its tensors to `operands`."""
        cls = type(item)
        if cls is list or cls is tuple:
            return [self.swapped(part, operands) for part in item]
        if cls in _PLAIN or not isinstance(item, torch.Tensor):
            return item
        if not isinstance(item, StandIn) or item.lifetimes is not self.lifetimes:
            item = self._stand_in_for(item)
        operands.append(item)
        return item

    def _stand_in_for(self, tensor: torch.Tensor) -> StandIn:
        if isinstance(tensor, FakeTensor):
            raise CaptureError(LEFT_BEHIND)
        if dispatches_itself(type(tensor)):
            raise CaptureError(f"it returns or stores a {type(tensor).__name__}, which a program cannot")
        if id(tensor) not in self.stand_ins:
            form = self.form_like(tensor)
            self.constants.append((var := Var("constant", form.type), tensor))
            self.stand_ins[id(tensor)] = self.param(form, var)
        self.unswapped[id(tensor)] = tensor
        return self.stand_ins[id(tensor)]

    def argument(self, item: Any) -> Argument:
        """Convert an operator's argument to the IR's form."""
        cls = type(item)
        if cls is StandIn:
            return None if item.variable is ABSENT else item.variable
        if cls in _PLAIN:
            return item
        if isinstance(item, list | tuple):
            return tuple([self.argument(part) for part in item])
        if cls in SYMBOLIC:
            return self.scalars.argument(item.node.expr)
        if cls in (torch.dtype, torch.layout, torch.memory_format):
            return Name(name_of(item))
        if cls is torch.device:
            return str(item)
        raise CaptureError(f"an operator is given a {cls.__name__}, which a program cannot hold")

    def emit(self, op: OpOverload, args: Any, kwargs: dict[str, Any], inferred: Inferred) -> Any:
        """Append a call, and return what stands for its result."""
        name, stem = _names(op)
        value, unpack = inferred.value, isinstance(inferred.value, list | tuple)
        values = value if unpack else () if value is None else (value,)
        results = tuple([Var(stem, _type_of(item)) for item in values])
        keywords = {key: self.argument(item) for key, item in kwargs.items()}
        call = Op(name, self.argument(args), keywords, results, self.source, unpack=unpack and bool(results))
        self.ops.append(call)
        if inferred.unbacked:
            self._bind(call, values, inferred.unbacked)
        root = args[0].root if inferred.is_view else None
        made = [
            self.stand_in(item, var, root) if type(item) is Form else item
            for item, var in zip(values, results, strict=True)
        ]
        return type(value)(made) if unpack else made[0] if made else None

    def _bind(self, call: Op, values: Any, unbacked: frozenset[Any]) -> None:
        """Give a variable to each new symbol that depends on data."""
        known = self.scalars.variables
        for value, var in zip(values, call.results, strict=True):
            if isinstance(value, SYMBOLIC):
                known.update(dict.fromkeys((value.node.expr, *value.node.expr.free_symbols & unbacked), var))
            elif isinstance(value, Form):
                for dim, size in enumerate(value.template.shape):
                    if isinstance(size, torch.SymInt) and size.node.expr in unbacked:
                        known[size.node.expr] = self.builder().call("aten.sym_size.int", INT, var, dim)
        if call.name in _PICKING_COLUMNS and type(columns := call.operands[0].tensor.shape[-1]) is int:
            torch._check(values[-1].template.size(0) <= columns)
        counts = [var.tensor.numel for var in call.operands if hasattr(var.type, "numel")]
        for symbol in unbacked:
            self.translator.note_origin(symbol, counts)

    def assert_assumptions(self) -> None:
        """Record checks of what torch has lately assumed about sizes that depend on data."""
        if self._assertions == self.environment.num_deferred_runtime_asserts:
            return
        self._assertions = self.environment.num_deferred_runtime_asserts
        for claims in self.environment.deferred_runtime_asserts.values():
            for claim in (item.expr for item in claims if item.expr not in self._asserted):
                self._asserted.add(claim)
                if self.translator.is_backed(claim):
                    self.translator.require(self.translator.expression(claim))
                else:
                    message = f"the capture took for granted that {claim}, at {self.source}"
                    self.builder().do("aten._assert_scalar.default", self.scalars.argument(claim), message)

    @contextmanager
    def nested(self) -> Iterator[list[Op]]:
        """Collect the operations that are recorded meanwhile, for a block that runs any number of times."""
        self.assert_assumptions()
        self.literals.forget()
        self.inference.forget_data()
        outer, self.ops = self.ops, []
        try:
            yield self.ops
            self.assert_assumptions()
        finally:
            self.ops = outer
            self.inference.forget_data()


@cache
def _may_fail(op: OpOverload) -> bool:
    """Whether programs catch the errors that it raises for some data, as for a singular matrix."""
    name = op.__name__.partition(".")[0].lstrip("_").removeprefix("linalg_")
    return name in _FAILING.split()


@cache
def _names(op: OpOverload) -> tuple[str, str]:
    """The operator's name in the IR, and that of its results."""
    return str(op), op.__name__.partition(".")[0]


def _type_of(value: Any) -> Type:
    if type(value) is Form:
        return value.type
    if type(value) not in _NUMBER_TYPES:
        raise CaptureError(f"an operator returns a {type(value).__name__}")
    return _NUMBER_TYPES[type(value)]
