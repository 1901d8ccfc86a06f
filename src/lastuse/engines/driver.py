"""The translation of a flat program for the native driver in `cpp/program.h`, which runs it without Python.

Each variable and each size gets a register. Kernels are called through torch's dispatcher, just as the
other engines call them, so results and allocations are the same. The few that are written in Python are
called back. Nothing is compiled for a program, so no text of a model ever reaches a compiler.
"""

from __future__ import annotations

import ast
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch

from lastuse.devices.cpu.extensions import Extension
from lastuse.devices.cpu.linking import Interface, against_torch
from lastuse.internals import OpOverload, body_address, has_kernel, schema_of
from lastuse.ir.caches import APPEND
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Function, Name, Op, Var
from lastuse.ir.runner import Runner
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.ir.types import BOOL, FLOAT, INT, SizeType, Type, is_tensor
from lastuse.ops import native
from lastuse.ops.resolve import constant, kernel, overload
from lastuse.support.build import BuildError

Described: TypeAlias = tuple[str, Any]  # an argument's kind and payload; see `cpp/values.h`

# Torch's headers take most of the compiler's time and memory. These leave out those of its operators.
_FLAGS = ("-O1", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS")
_ENUMERATED = {
    "Layout": {"strided": 0},
    "MemoryFormat": {"contiguous_format": 0, "preserve_format": 1, "channels_last": 2, "channels_last_3d": 3},
}
_NUMBERS: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (float,),
    "number": (bool, int, float, complex),
}
_PYTHON_TYPES: dict[Type, type] = {INT: int, FLOAT: float, BOOL: bool}
_LISTS = ("int", "float", "bool", "Tensor", "Optional[Tensor]")


class _Instruction(NamedTuple):
    """One instruction for the driver. `target` is an operator's name, a callback or nested instructions."""

    code: str
    arguments: Sequence[Described]
    results: Sequence[int]
    target: Any = None
    number: int = -1


class _Description(NamedTuple):
    """A whole program for the driver."""

    instructions: list[_Instruction]
    results: list[Described]
    registers: int


class _Unsupported(Exception):
    """The signal that the driver has no form for an argument or an operation."""


@Extension
def driver_library() -> ModuleType:
    """Build and load `cpp/driver.cpp`, and return its functions as a module."""
    file = Path(__file__).parent / "cpp" / "driver.cpp"
    library = ctypes.PyDLL(against_torch(file, Interface.PYTHON, _FLAGS, 512 << 20).load()._name)
    module = ModuleType("driver")
    sample = torch.Tensor()
    if library.lastuse_add_functions(
        *map(ctypes.py_object, (module, sample)), ctypes.c_void_p(body_address(sample))
    ):
        raise BuildError(f"the driver does not know the tensors of torch {torch.__version__}")
    return module


def link(function: Function, pinned: Mapping[Op, Sequence[int]] | None = None) -> object | None:
    """Load a function into the driver, for `native_runner`.

    None if there is no driver, or the program branches.

    A product that `pinned` has parts for is called back only while some of those are not pinned.
    """
    library = driver_library()
    try:
        return library and library.load(_Describer(function, pinned or {}).describe())
    except _Unsupported:
        return None


def native_runner(linked: object) -> Runner:
    """Return the runner of a linked function. The cursor that it is given must be an arena's counters."""
    library = driver_library()
    assert library is not None
    return partial(library.run, linked)


class _Describer:
    """The translator of one function into the driver's instructions."""

    def __init__(self, function: Function, pinned: Mapping[Op, Sequence[int]]) -> None:
        self._body, self._pinned = function.body, pinned
        self._numbers = {op: number for number, op in enumerate(function.body.walk())}
        self._registers: dict[object, int] = {}
        self._symbols: dict[str, Described] = {}
        self._code: list[_Instruction] = []

    def describe(self) -> _Description:
        code = self._block(self._body)
        results = [self._leaf(value) for value in self._body.results]
        return _Description(code, results, len(self._registers))

    def _register(self, key: object) -> int:
        return self._registers.setdefault(key, len(self._registers))

    def _block(self, block: Block) -> list[_Instruction]:
        outer, symbols, code = self._code, self._symbols, list[_Instruction]()
        self._code, self._symbols = code, dict(symbols)
        for var in block.params:
            self._register(var)
        for name, (var, dim) in size_bindings(block.params).items():
            value = self._leaf(var)
            self._symbols[name] = value if dim is None else self._compute("size", value, ("number", dim))
        for op in block.ops:
            code.append(self._instruction(op))
        if block is not self._body:
            self._code, self._symbols = outer, symbols
        return code

    def _instruction(self, op: Op) -> _Instruction:
        if op.name == "drop":
            return _Instruction("drop", (), [self._register(var) for var in op.args])
        if op.name == "for":
            bounds, counters = list(map(self._leaf, op.args)), list(map(self._register, op.blocks[0].params))
            return _Instruction("for", bounds, counters, self._block(op.blocks[0]))
        if not op.is_kernel:
            raise _Unsupported
        results, number = list(map(self._register, op.results)), self._numbers[op]
        try:
            if op.name == APPEND:
                return self._append(op, results, number)
            return self._kernel(*_dispatched(op), results, number)
        except _Unsupported:
            values = list(map(self._leaf, _variable_parts((*op.args, *op.kwargs.values()))))
            callback = _Instruction("python", values, results, _callback(op), number)
        if op not in self._pinned:
            return callback
        product, args = native.operator("lastuse.pinned_product"), (op.args[0], op.args[2], self._pinned[op])
        self._code.append(self._kernel(product, args, {}, results, number))
        return _Instruction("if none", (), results, [callback])

    def _append(self, op: Op, results: list[int], number: int) -> _Instruction:
        """Spell out `ops.caches.append` in ATen calls, so that it needs no callback."""
        (cache, new, dim), grown, aten = op.args, op.result.tensor, torch.ops.aten
        room, ends = Var("room", new.type), (cache.tensor.shape[dim], new.tensor.shape[dim])
        self._code.append(
            self._kernel(aten.as_strided.default, (cache, grown.shape, grown.strides), {}, results, number)
        )
        self._code.append(
            self._kernel(aten.narrow.default, (op.result, dim, *ends), {}, [self._register(room)], number)
        )
        self._code.append(self._kernel(aten.copy_.default, (room, new), {}, [], number))
        return _Instruction("drop", (), [self._register(room)])

    def _kernel(
        self, found: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: list[int], number: int
    ) -> _Instruction:
        name = schema_of(found).name, schema_of(found).overload_name
        return _Instruction("kernel", self._arguments(found, args, kwargs), results, name, number)

    def _arguments(
        self, found: OpOverload, args: Sequence[Argument], kwargs: dict[str, Any]
    ) -> list[Described]:
        described = []
        for position, (name, type_, length, default) in enumerate(_parameters(found)):
            value = args[position] if position < len(args) else kwargs.get(name, default)
            described.append(
                self._typed((value,) * length if length and type(value) is int else value, type_)
            )
        return described

    def _typed(self, value: Argument, type_: str) -> Described:
        if type_.startswith("Optional["):
            return ("number", None) if value is None else self._typed(value, _inner(type_))
        if type_.startswith("List[") and _inner(type_) in _LISTS and isinstance(value, tuple | list):
            return _inner(type_), [self._typed(item, _inner(type_)) for item in value]
        if type_ == "Tensor" and isinstance(value, Var) and is_tensor(value.type):
            return self._leaf(value)
        if type_ == "Tensor" and _number_type(value) in _NUMBERS["number"]:
            return "wrapped", [self._leaf(value)]
        if _number_type(value) in _NUMBERS.get(type_, ()):
            return self._leaf(value)
        return _constant(value, type_)

    def _leaf(self, value: Argument) -> Described:
        if isinstance(value, Var):
            return "register", self._register(value)
        if is_symbolic(value):
            return self._size(ast.parse(size_text(value), mode="eval").body)
        if not isinstance(value, int | float | complex | None) or (type(value) is int and abs(value) >> 63):
            raise _Unsupported
        return "number", value

    def _size(self, node: Any) -> Described:
        if isinstance(node, ast.Constant):
            return self._leaf(node.value)
        if isinstance(node, ast.Name):
            return self._symbols[node.id]
        if isinstance(node, ast.UnaryOp):
            return self._compute("Sub", ("number", 0), self._size(node.operand))
        if isinstance(node, ast.BinOp):
            return self._compute(type(node.op).__name__, self._size(node.left), self._size(node.right))
        return reduce(
            lambda left, right: self._compute(node.func.id, left, right), map(self._size, node.args)
        )

    def _compute(self, code: str, left: Described, right: Described) -> Described:
        result = self._register(object())
        self._code.append(_Instruction(code, (left, right), (result,)))
        return "register", result


def _dispatched(op: Op) -> tuple[OpOverload, tuple[Argument, ...], dict[str, Any]]:
    """The operator that a call comes to. One from outside ATen is called as Python would call it."""
    if op.name in native.OPERATORS:
        return native.operator(op.name), op.args, {}
    if op.name == "lastuse.empty":
        return torch.ops.aten.empty_permuted.default, op.args[:2], {"dtype": op.args[2], "device": op.args[3]}
    found = overload(op.name)
    if found is None or found.namespace != "aten" or not has_kernel(found):
        raise _Unsupported
    returns = [str(item.type) for item in schema_of(found).returns]
    if any(item.startswith("List[") for item in returns) and (len(returns) > 1 or not op.unpack):
        raise _Unsupported
    return found, op.args, dict(op.kwargs)


@cache
def _parameters(found: OpOverload) -> list[tuple[str, str, int | None, Any]]:
    arguments: Any = schema_of(found).arguments
    return [
        (item.name, str(item.real_type).replace("SymInt", "int"), item.N, item.default_value)
        for item in arguments
    ]


def _inner(type_: str) -> str:
    return type_[type_.index("[") + 1 : -1]


def _number_type(value: Argument) -> type | None:
    if not isinstance(value, Var):
        return int if is_symbolic(value) else type(value)
    return int if isinstance(value.type, SizeType) else _PYTHON_TYPES.get(value.type)


def _constant(value: Argument, type_: str) -> Described:
    if type_ == "float" and type(value) is int:
        return "number", float(value)
    if type_ in ("str", "Device") and isinstance(value, str):
        return "text" if type_ == "str" else "device", value
    if type_ == "ScalarType" and isinstance(value, Name):
        return "dtype of", torch.empty(0, dtype=constant(value), device="cpu")
    if isinstance(value, Name) and value.text in _ENUMERATED.get(type_, ()):
        return "number", _ENUMERATED[type_][value.text]
    if type_ in (*_ENUMERATED, "ScalarType") and type(value) is int:
        return "number", value
    raise _Unsupported


def _variable_parts(argument: Argument) -> Iterator[Argument]:
    if type(argument) is tuple:
        for item in argument:
            yield from _variable_parts(item)
    elif isinstance(argument, Var) or is_symbolic(argument):
        yield argument


def _callback(op: Op) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Wrap a Python kernel as a function from the values of the call's variables to those of its results."""
    function, varying = (
        kernel(op.name),
        {at: item for at, item in enumerate(op.args) if [*_variable_parts(item)]},
    )
    fixed = [None if at in varying else _filled(item, iter(())) for at, item in enumerate(op.args)]

    def call(values: Sequence[Any]) -> Sequence[Any]:
        supply, args = iter(values), fixed.copy()
        for at, item in varying.items():
            args[at] = next(supply) if type(item) is Var else _filled(item, supply)
        result = function(*args, **{key: _filled(value, supply) for key, value in op.kwargs.items()})
        return result if op.unpack else [result][: len(op.results)]

    return call


def _filled(argument: Argument, supply: Iterator[Any]) -> Any:
    if type(argument) is tuple:
        return tuple([_filled(item, supply) for item in argument])
    if isinstance(argument, Var) or is_symbolic(argument):
        return next(supply)
    return constant(argument) if isinstance(argument, Name) else argument
