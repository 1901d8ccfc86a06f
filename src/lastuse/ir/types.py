"""The types of the IR. All are immutable and compare by value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import TypeAlias

from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, evaluator, normal, product

ALIGNMENT = 64


@lru_cache
def itemsize(dtype: str) -> int:
    """Return the bytes of one element, from the width in the dtype's name."""
    digits = "".join(character if character.isdigit() else " " for character in dtype).split()
    return max(1, int(digits[0]) // 8) if digits else 1


def aligned(count: int) -> int:
    """Round a number of bytes up to the allocator's alignment."""
    return -(-count // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorType:
    """A tensor of known rank. `strides` are those expected: speed may rest on them, but no result does."""

    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device: str = "cpu"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.shape, self.strides, self.device))

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def is_floating(self) -> bool:
        """Whether the dtype is a real floating-point one."""
        return "float" in self.dtype

    @cached_property
    def is_static(self) -> bool:
        """Whether no size is symbolic."""
        return all(isinstance(size, int) for size in self.shape)

    @cached_property
    def depends_on_data(self) -> bool:
        """Whether any size is known only once the program has run."""
        return any(map(depends_on_data, self.shape))

    @cached_property
    def numel(self) -> Size:
        """The number of elements, which may be symbolic."""
        return product(self.shape)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the outermost in memory to the innermost."""
        placed = [dim for dim in range(self.rank) if self.shape[dim] != 1 and self.strides[dim] != 0]
        by_stride = iter(sorted(placed, key=lambda dim: -evaluate(self.strides[dim], _LARGE)))
        return tuple(next(by_stride) if dim in placed else dim for dim in range(self.rank))

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the expected strides are row-major and dense."""
        return self.has_strides(dense_strides(self.shape))

    def has_strides(self, strides: Sequence[Size]) -> bool:
        """Return whether `strides` reach the same elements: those of dimensions of size 1 do not matter."""
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides, strict=True))

    def sizes_at(self, sizes: Sizes) -> tuple[int, ...]:
        """Return the shape for these values of the symbols."""
        return self.shape if self.is_static else self._shape_at(sizes)

    def bytes_at(self, sizes: Sizes) -> int:
        """Return the bytes of a dense tensor of this type."""
        return self._static_bytes or prod(self.sizes_at(sizes)) * itemsize(self.dtype)

    @cached_property
    def _shape_at(self) -> Callable[[Sizes], tuple[int, ...]]:
        return evaluator(self.shape)

    @cached_property
    def _static_bytes(self) -> int:
        return self.numel * itemsize(self.dtype) if self.is_static else 0


class _Large(dict[str, int]):
    """Sizes in which every symbol is large, for putting strides in order."""

    def __missing__(self, name: str) -> int:
        return 1 << 20


_LARGE = _Large()


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Return the strides of a dense tensor whose dimensions lie in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = normal(step * shape[dim])
    return tuple(strides)


def channels_last(rank: int) -> tuple[int, ...]:
    """Return the order of dimensions in torch's channels-last memory format."""
    return (0, *range(2, rank), 1)


def tensor(
    dtype: str, shape: Sequence[Size], device: str = "cpu", order: Sequence[int] | None = None
) -> TensorType:
    """Return a dense tensor type, contiguous unless `order` says otherwise."""
    return _dense_type(dtype, tuple(shape), device, None if order is None else tuple(order))


@lru_cache(maxsize=1 << 11)
def _dense_type(
    dtype: str, shape: tuple[Size, ...], device: str, order: tuple[int, ...] | None
) -> TensorType:
    """Intern a dense type, so that equal layers share its cached properties."""
    return TensorType(dtype, tuple(map(normal, shape)), dense_strides(shape, order), device)


@dataclass(frozen=True)
class SizeType:
    """The type of an integer that is known to equal `size`."""

    size: Size


@dataclass(frozen=True)
class NamedType:
    """A type known by its name: `Int`, `Float`, `Bool`, a `Tensor` of unknown shape, `Ref[A]`, `Weak[A]`, or
    a declared data type.
    """

    name: str
    args: tuple[Type, ...] = ()


@dataclass(frozen=True)
class TupleType:
    """The type of a tuple, with that of each item."""

    items: tuple[Type, ...] = ()


@dataclass(frozen=True)
class FunctionType:
    """The type of a function or a closure."""

    params: tuple[Type, ...]
    result: Type


@dataclass(frozen=True)
class TypeVariable:
    """A type parameter, or an unknown of inference."""

    name: str


Type: TypeAlias = TensorType | SizeType | NamedType | TupleType | FunctionType | TypeVariable

INT, FLOAT, BOOL, ANY_TENSOR = NamedType("Int"), NamedType("Float"), NamedType("Bool"), NamedType("Tensor")
UNIT = TupleType()
ONE = SizeType(1)  # the count of a loop that the model wrote, which goes row by row

# Types that only the compiler writes: an `Int` or a `Float`, a cell kept for reuse, and a kernel's list.
NUMBER, TOKEN, SEQUENCE = NamedType("_Number"), NamedType("_Token"), "_Sequence"
HOST = NamedType("_Host")  # the caller's object, which a program only passes on to `lastuse.*` kernels


@dataclass(frozen=True)
class DataType:
    """A declared type: its parameters, and each constructor with the types of its fields."""

    name: str
    params: tuple[str, ...]
    constructors: tuple[tuple[str, tuple[Type, ...]], ...]

    def fields(self, constructor: str, args: Sequence[Type]) -> tuple[Type, ...]:
        """Return the types of a constructor's fields, with `args` for the type parameters."""
        mapping = dict(zip(self.params, args, strict=True))
        return tuple(substitute(item, mapping) for item in dict(self.constructors)[constructor])


OPTION = DataType("Option", ("A",), (("None", ()), ("Some", (TypeVariable("A"),))))

# The number of arguments that each built-in type takes.
BUILT_IN = {
    **dict.fromkeys(("Int", "Float", "Bool", "Tensor", NUMBER.name, TOKEN.name, HOST.name), 0),
    **dict.fromkeys(("Ref", "Weak", "Option", SEQUENCE), 1),
}


def parts(type_: Type) -> tuple[Type, ...]:
    """Return the types that are written directly inside `type_`."""
    if isinstance(type_, FunctionType):
        return (*type_.params, type_.result)
    if isinstance(type_, TupleType):
        return type_.items
    return type_.args if isinstance(type_, NamedType) else ()


def with_parts(type_: Type, new: Sequence[Type]) -> Type:
    """Return `type_` with its `parts` replaced."""
    if isinstance(type_, FunctionType):
        return FunctionType(tuple(new[:-1]), new[-1])
    if isinstance(type_, TupleType):
        return TupleType(tuple(new))
    return NamedType(type_.name, tuple(new)) if isinstance(type_, NamedType) and new else type_


def substitute(type_: Type, mapping: Mapping[str, Type]) -> Type:
    """Replace type variables by the types that `mapping` gives for their names."""
    if isinstance(type_, TypeVariable):
        return mapping.get(type_.name, type_)
    return with_parts(type_, [substitute(part, mapping) for part in parts(type_)])


def is_tensor(type_: Type) -> bool:
    """Return whether a type is a tensor's, of known shape or not."""
    return isinstance(type_, TensorType) or type_ == ANY_TENSOR
