"""The protocol through which analyses and passes ask about kernels. `lastuse.ops` implements it for torch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from lastuse.ir.devices import Device
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.sizes import Size, Sizes, evaluate
from lastuse.ir.types import TensorType

# How the results of tiles combine when the tiled dimension is reduced away.
SUM, MEAN, MAX, MIN, LOGSUMEXP = "sum", "mean", "max", "min", "logsumexp"
# The result is the first operand with some elements changed, as by a scatter. Tiles change one copy in turn.
UPDATED = "updated"

# The kernel `add_to(total, part)`, and the dtypes of a total that lose nothing by many small additions.
ADD_TO = "lastuse.add_to"
WIDE = ("float32", "float64")


def is_attention(op: Op) -> bool:
    """Return whether a call is to an attention kernel, of any library, forward or backward."""
    return "attention" in op.name


def may_slide_window(op: Op) -> bool:
    """Return whether a call is a convolution, a pooling or a framing, forward or backward."""
    return any(word in op.name for word in ("conv", "pool", "unfold", "im2col", "col2im"))


class HeapReason(StrEnum):
    """The reason why an allocation is on the heap and not in the arena, in the words of a report."""

    RESULT = "it is a result, which belongs to the caller"
    GRADIENT = "it is a gradient"
    SAVED = "it waits for backward"
    FETCHED = "it is a window on a file"
    DEPENDS_ON_DATA = "its size depends on data"
    HAS_EFFECTS = "its operator may have effects, so planning does not run it"
    PROBE_FAILED = "its kernel cannot be tried on zeros"
    TOO_LARGE = "trying its kernel would take more than the budget"
    NO_ARENA = "there is no arena for its device"
    KEPT_BY_KERNEL = "its kernel keeps it"
    ESCAPED = "may keep it"  # follows the name of the operator that may


@dataclass(slots=True)
class Facts:
    """The aliasing and the side effects of one call."""

    views: tuple[Var, ...] = ()  # operands whose storage the results may share
    allocates: bool = True  # false if the results are expected to be nothing but views, or are lent
    whole: bool = False  # the result is a view that has each element of its operand once
    writes: tuple[Var, ...] = ()
    accumulates: bool = False  # it only adds to what it writes, so such calls commute
    ordered: bool = False  # it has effects: never dropped, repeated, or moved past another that has
    escapes: tuple[Var, ...] = ()  # operands that it may keep, or whose layout in memory it can see
    read_only: bool = False  # nothing may be written over its results
    opaque: bool = False  # it runs code that planning must not run
    checks: bool = False  # it is one of the model's assertions, which `ir/checks.py` describes
    is_pure: bool = field(init=False)
    is_view: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_pure = not (self.writes or self.ordered or self.opaque)
        self.is_view = self.is_pure and not self.allocates and bool(self.views)


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or a pooling, along one axis.

    The result has `spread` rows for each `stride` of the operand.

    `before` and `after` are how far the kernel reaches past the operand's ends, in rows times `spread`.

    A weight's gradient sums over the window's positions. Its `counted` operand has a row for each of them,
    and so is cut as a result would be.
    """

    stride: int = 1
    spread: int = 1
    before: int = 0
    after: int = 0
    counted: int | None = None


@dataclass(frozen=True)
class Axis:
    """One way to run a call in tiles: the dimension of each operand and result that is cut.

    None stands for an operand that is needed whole, or a result that is absent. A string says how partial
    results combine. The dimensions may differ in size, as those of a reshape do: any number that divides
    them all cuts each into that many equal, consecutive parts. With a `window`, parts overlap.
    """

    operands: tuple[int | None, ...]
    results: tuple[int | str | None, ...]
    window: Window | None = None
    groups: int = 0  # parts must hold whole groups, so their number divides this too


@dataclass(frozen=True)
class View:
    """The concrete dtype, shape and strides with which a tensor reaches a kernel."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str = "cpu"
    requires_grad: bool = False  # some kernels choose their method by it

    @property
    def span(self) -> int:
        """The number of elements from its first to its last, gaps included."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum(max(size - 1, 0) * stride for size, stride in pairs)

    @staticmethod
    def of(type_: TensorType, sizes: Sizes) -> View:
        """Return the view that a tensor type has at these sizes."""
        strides = tuple(evaluate(stride, sizes) for stride in type_.strides)
        return View(type_.dtype, type_.sizes_at(sizes), strides, type_.device)


@dataclass(frozen=True)
class ResultStorage:
    """The storage of one result: the call's `allocation`th, that of some `operands`, or either."""

    view: View | None
    allocation: int | None = None
    operands: tuple[int, ...] = ()


@dataclass(frozen=True)
class Footprint:
    """The allocations of one call. An event `n >= 0` takes `n` bytes, and `~k` frees the `k`th of them."""

    events: tuple[int, ...]
    results: tuple[ResultStorage, ...]
    hidden: int = 0  # scratch on the host that bypasses the allocator
    unmeasured: HeapReason | None = None  # why the events may not be exact, and so are on the heap


class Operators(Hashable, Protocol):
    """The questions that planning asks about kernel calls."""

    corrections: int  # how often a footprint has shown the model of scratch to be too low, and corrected it

    def forget(self, repeatably: bool = False) -> None:
        """Undo the corrections to the scratch model.

        With `repeatably`, later corrections are the same under every budget.
        """

    def device(self, name: str) -> Device:
        """Return the description of the device with this name."""

    def bound(self, block: Block, budget: int | None = None) -> None:
        """From now on, count only the memory that this block's budget bounds, and probe within it."""

    def held_bytes(self, var: Var, sizes: Sizes) -> int:
        """Return the bytes that a dense value of this type counts for against the budget."""

    def facts(self, op: Op) -> Facts:
        """Return what a call aliases and writes, and whether it has other effects."""

    def shape_only(self, op: Op) -> Sequence[int]:
        """Return the positions in `op.operands` whose data the call never reads."""

    def axes(self, op: Op) -> Sequence[Axis]:
        """List the ways in which a call can be tiled."""

    def lacks_rule(self, op: Op) -> bool:
        """Return whether the call's operator has no tiling rule at all."""

    def resize(self, tile: Op, axis: Axis, start: Size) -> Sequence[Op]:
        """Return the operations that compute one tile of a call.

        `tile` is the call with its operands and results replaced by their parts from row `start` on. Its
        other arguments, such as shapes and offsets, are adjusted to match.
        """

    def overwritable(self, op: Op) -> Sequence[Var]:
        """Return the operands over which the result can be written."""

    def overwrite(self, op: Op, operand: Var) -> Op:
        """Return the in-place form of a call, which writes its result over `operand`."""

    def plain_form(self, op: Op) -> Op | None:
        """Return the out-of-place form of an in-place call, if it has one."""

    def repeatable(self, op: Op) -> Op | None:
        """Return a pure call that recomputes this call's results, if there is one.

        It may give only the first result, computed from the others.
        """

    def seconds(self, op: Op, sizes: Sizes) -> float:
        """Return the modelled time of a call."""

    def scratch(self, op: Op, sizes: Sizes) -> int:
        """Return the modelled bytes that the call holds beyond its operands and results."""

    def footprint(self, op: Op, operands: Sequence[Any], sizes: Sizes) -> Footprint:
        """Return what a call allocates, measured where that is possible.

        `operands` has a `View` for each tensor, the value of each known number, and otherwise None.
        """
