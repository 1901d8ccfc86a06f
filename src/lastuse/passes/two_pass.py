"""Decompose a call that mixes a whole dimension into two passes: a reduction, then elementwise work.

Each pass can be tiled along that dimension, which the call itself cannot. The statistics are those of the
whole tensor, so tiles leave no seams. The two passes are slower than the one kernel, and round differently.

For example,

    def @main(%x: Tensor[(4, 999), float32]) {
      let %y: Tensor[(4, 999), float32] = aten.softmax.int(%x, 1, none);
      %y
    }

becomes

      let %exponentials: Tensor[(2, 4, 1), float32] = lastuse.exponentials(%x, 1);
      let %select: Tensor[(4, 1), float32] = aten.select.int(%exponentials, 0, 0);
      let %select_1: Tensor[(4, 1), float32] = aten.select.int(%exponentials, 0, 1);
      let %sub: Tensor[(4, 999), float32] = aten.sub.Tensor(%x, %select);
      let %exp: Tensor[(4, 999), float32] = aten.exp.default(%sub);
      let %div: Tensor[(4, 999), float32] = aten.div.Tensor(%exp, %select_1);
      let %y: Tensor[(4, 999), float32] = aten.reshape.default(%div, [4, 999]);
      %y
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from lastuse.analysis.aliases import Aliases
from lastuse.analysis.splits import is_half
from lastuse.ir.builder import dense
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.online import EXPONENTIALS, EXTREME, MOMENTS
from lastuse.ir.operators import Axis, Window
from lastuse.ir.sizes import Size, exact_quotient, product
from lastuse.ir.types import UNIT, TensorType
from lastuse.passes.arithmetic import Arithmetic

_Decomposition: TypeAlias = Callable[
    [Op, Arithmetic], Sequence[Var]
]  # gives the values of the call's results
_DECOMPOSITIONS: dict[str, tuple[_Decomposition, Callable[[Op], bool]]] = {}
_CONVOLUTION_BACKWARD = "aten.convolution_backward.default"
_NONE, _MEAN = 0, 1  # reductions of a loss


def crossing_axes(op: Op, aliases: Aliases) -> list[Axis]:
    """Approximate the axes that a call would have in two passes: its large tensors cut alike."""
    if op.name not in _DECOMPOSITIONS or not op.results:
        return []
    data = max(
        (var.tensor for var in op.operands[:2] if isinstance(var.type, TensorType)),
        key=lambda item: item.rank,
    )
    is_real = data.is_floating and 0 not in data.shape and not data.depends_on_data
    if not (is_real and all(map(aliases.is_plain, op.results)) and _DECOMPOSITIONS[op.name][1](op)):
        return []

    def cut(
        values: Sequence[Var], dim: int, shapes: Collection[object] = (data.shape,)
    ) -> tuple[int | None, ...]:
        return tuple(dim if getattr(var.type, "shape", None) in shapes else None for var in values)

    if op.name != _CONVOLUTION_BACKWARD:
        return [Axis(cut(op.operands, dim), cut(op.results, dim)) for dim in range(data.rank)]
    strides, read = _for_each(op.args[4], data.rank - 2), (op.args[1].tensor.shape,)
    windows = [Window(*((1, stride) if op.args[7] else (stride, 1)), counted=0) for stride in strides]
    return [
        Axis((dim, dim, None), (*cut(op.results[:1], dim, read), None, None), window)
        for dim, window in enumerate(windows, 2)
    ]


def in_two_passes(block: Block, positions: Collection[int]) -> Block:
    """Decompose the calls at `positions`. Their results keep their variables."""
    ops: list[Op] = []
    for position, op in enumerate(block.ops):
        if position not in positions:
            ops.append(op)
            continue
        math = Arithmetic(op.source, ops)
        for result, value in zip(op.results, _DECOMPOSITIONS[op.name][0](op, math), strict=False):
            if isinstance(result.type, TensorType):
                math.give(result, value)
    return block.with_ops(ops)


def _decomposes(
    names: str, when: Callable[[Op], bool] = lambda _: True
) -> Callable[[_Decomposition], _Decomposition]:
    def register(function: _Decomposition) -> _Decomposition:
        _DECOMPOSITIONS.update(dict.fromkeys(names.split(), (function, when)))
        return function

    return register


def _keeps_dtype(op: Op) -> bool:
    return bool(op.args[0].tensor.dtype == op.result.tensor.dtype)


@_decomposes(
    "aten.softmax.int aten._softmax.default aten.log_softmax.int aten._log_softmax.default", _keeps_dtype
)
def _softmax(op: Op, math: Arithmetic) -> list[Var]:
    data, dim = math.wide(op.args[0]), op.args[1] % op.result.tensor.rank
    top, total = math.summary(EXPONENTIALS, 2, data.tensor.dtype, [dim], data, dim)
    shifted = math.map("sub.Tensor", data, top)
    if "log" in op.name:
        return [math.map("sub.Tensor", shifted, math.map("log.default", total))]
    return [math.map("div.Tensor", math.map("exp.default", shifted), total)]


@_decomposes("aten._softmax_backward_data.default")
def _softmax_backward(op: Op, math: Arithmetic) -> list[Var]:
    gradient, output = map(math.wide, op.args[:2])
    total = math.sum(math.map("mul.Tensor", gradient, output), [op.args[2] % output.tensor.rank])
    return [math.map("mul.Tensor", math.map("sub.Tensor", gradient, total), output)]


@_decomposes("aten._log_softmax_backward_data.default")
def _log_softmax_backward(op: Op, math: Arithmetic) -> list[Var]:
    gradient, output = map(math.wide, op.args[:2])
    total = math.sum(gradient, [op.args[2] % output.tensor.rank])
    return [math.map("sub.Tensor", gradient, math.map("mul.Tensor", math.map("exp.default", output), total))]


def _labels(math: Arithmetic, table: Var, target: Var, weight: Var | None, ignored: int) -> tuple[Var, Var]:
    """Where the table has each row's label, and what each row counts for, as a column."""
    rows, width = table.tensor.shape
    counted = math.map("ne.Scalar", target, ignored, dtype="bool")
    classes = math.arange(width, table.tensor.device)
    # The lookup raises an error for a label that is out of range.
    labels = math.lookup(classes, math.map("mul.Tensor", math.convert(target, "int64"), counted))
    weights = math.convert(counted, "float32" if is_half(table) else table.tensor.dtype)
    if weight is not None:
        weights = math.map("mul.Tensor", weights, math.wide(math.lookup(weight, labels)))
    places = math.map("eq.Tensor", math.view(labels, (rows, 1)), classes, dtype="bool", like=table)
    return places, math.view(weights, (rows, 1))


@_decomposes(
    "aten.nll_loss.default aten.nll_loss_nd.default aten.nll_loss_forward.default",
    lambda op: op.args[0].tensor.rank == 2 and op.args[3] != _MEAN,
)
def _class_loss(op: Op, math: Arithmetic) -> list[Var]:
    table = math.wide(op.args[0])
    places, weights = _labels(math, table, op.args[1], op.args[2], op.args[4])
    picked = math.sum(math.map("where.ScalarOther", places, table, 0, dtype=table.tensor.dtype), [1])
    counted = math.map("masked_fill.Scalar", picked, math.map("eq.Scalar", weights, 0, dtype="bool"), 0)
    losses = math.map("neg.default", math.map("mul.Tensor", counted, weights))
    return [losses if op.args[3] == _NONE else math.sum(losses, [0]), math.sum(weights, [0])]


def _factors(math: Arithmetic, scale: Var, weights: Var) -> Var:
    """Each row's weight times its scale, which is not a number if every label is ignored."""
    factors = math.map("mul.Tensor", weights, math.view(math.wide(scale), (scale.tensor.numel, 1)))
    return math.map("masked_fill.Scalar", factors, math.map("eq.Scalar", weights, 0, dtype="bool"), 0)


@_decomposes("aten.nll_loss_backward.default", lambda op: op.result.tensor.rank == 2)
def _class_loss_backward(op: Op, math: Arithmetic) -> list[Var]:
    scale, table, target, weight, reduction, ignored, total = op.args
    places, weights = _labels(math, table, target, weight, ignored)
    if reduction == _MEAN:
        scale = math.map("div.Tensor", math.wide(scale), total)
    factors = math.map("neg.default", _factors(math, scale, weights))
    return [math.map("where.ScalarOther", places, factors, 0, dtype=factors.tensor.dtype)]


@_decomposes("lastuse.cross_entropy_backward")
def _cross_entropy_backward(op: Op, math: Arithmetic) -> list[Var]:
    table, scale = op.args[:2]
    places, weights = _labels(math, table, *op.args[2:])
    errors = math.map("sub.Tensor", math.map("exp.default", table), math.convert(places, table.tensor.dtype))
    return [math.map("mul.Tensor", errors, _factors(math, scale, weights))]


@_decomposes(
    "aten.argmax.default aten.argmin.default aten.max.dim aten.min.dim",
    lambda op: op.args[1] is not None or op.args[0].tensor.is_contiguous,
)
def _extreme(op: Op, math: Arithmetic) -> list[Var]:
    data, dim = op.args[:2]
    if dim is None:
        data, dim = math.view(data, (data.tensor.numel,)), 0
    dim, largest = dim % data.tensor.rank, "max" in op.name
    value, position = math.summary(EXTREME, 2, "float64", [dim], data, dim, largest, 0)
    return (
        [position] if "arg" in op.name else [value if largest else math.map("neg.default", value), position]
    )


def _for_each(values: tuple[int, ...], count: int) -> tuple[int, ...]:
    return values * count if len(values) == 1 else values


def _pads_a_whole_step(op: Op) -> bool:
    """A dilated transposed convolution may pad its output by a stride, which has no plain inverse."""
    return bool(op.args[7]) and max(op.args[8]) >= min(op.args[4])


@_decomposes(
    _CONVOLUTION_BACKWARD,
    lambda op: len(op.operands) == 3 and op.args[1].tensor.is_static and not _pads_a_whole_step(op),
)
def _convolution_backward(op: Op, math: Arithmetic) -> list[Var]:
    """The input's gradient slides a window and the others are sums, so in space each is a call apart."""
    gradient, data, weight, _, *options, transposed, _, groups, _ = op.args
    rank = data.tensor.rank
    steps = zip(*(_for_each(item, rank - 2) for item in options), strict=True)
    sizes = zip(data.tensor.shape[2:], gradient.tensor.shape[2:], weight.tensor.shape[2:], steps, strict=True)
    unreached = tuple(
        0 if transposed else read - (made - 1) * stride + 2 * padding - dilation * (width - 1) - 1
        for read, made, width, (stride, padding, dilation) in sizes
    )
    args = (gradient, weight, None, *options, not transposed, unreached, groups)
    of_data = math.call("aten.convolution.default", dense(data.tensor), *args)
    of_weight = Var("gradient", dense(weight.tensor))
    results = (Var("none", UNIT), of_weight, Var("none", UNIT))
    math.ops.append(replace(op.with_arg(10, (False, True, False)), results=results))
    return [of_data, of_weight, math.sum(gradient, [0, *range(2, rank)])]


def _moments(math: Arithmetic, data: Var, dims: Sequence[int]) -> list[Var]:
    return math.summary(MOMENTS, 3, "float64", dims, data, tuple(dims))


def _unbiased(math: Arithmetic, variance: Var, count: Var, correction: float) -> Var:
    freedom = math.map("clamp_min.default", math.map("sub.Scalar", count, correction), 0)
    return math.map("div.Tensor", math.map("mul.Tensor", variance, count), freedom)


@_decomposes(
    " ".join(
        f"aten.{name}.{overload}"
        for name in ("var", "std", "var_mean", "std_mean")
        for overload in ("correction", "dim", "default")
    )
)
def _variance(op: Op, math: Arithmetic) -> list[Var]:
    data, *rest = op.args
    if op.name.endswith(".correction"):
        named, correction = rest[0], op.kwargs.get("correction")
    else:
        named, correction = (rest[0], int(rest[1])) if op.name.endswith(".dim") else (None, int(rest[0]))
    dims = sorted(dim % data.tensor.rank for dim in named or range(data.tensor.rank))
    count, mean, variance = _moments(math, math.wide(data), dims)
    variance = _unbiased(math, variance, count, 1 if correction is None else correction)
    return [math.map("sqrt.default", variance) if "std" in op.name else variance, mean]


class _Norm:
    """A normalisation of `data` over `dims`. Its weight and bias have the shape `affine`."""

    def __init__(self, math: Arithmetic, data: Var, dims: Sequence[int], affine: tuple[Size, ...]) -> None:
        self._math, self._dims, self._affine = math, list(dims), affine
        self._data = math.wide(data)

    @staticmethod
    def of_groups(math: Arithmetic, data: Var, groups: Size) -> _Norm:
        _, channels, *space = data.tensor.shape
        grouped = math.split_dimension(data, 1, (groups, exact_quotient(channels, groups)))
        affine = (1, *grouped.tensor.shape[1:3], *[1] * len(space))
        return _Norm(math, grouped, range(2, grouped.tensor.rank), affine)

    @staticmethod
    def of_batch(math: Arithmetic, data: Var) -> _Norm:
        _, channels, *space = data.tensor.shape
        return _Norm(math, data, [0, *range(2, data.tensor.rank)], (1, channels, *[1] * len(space)))

    def moments(self) -> list[Var]:
        return _moments(self._math, self._data, self._dims)

    def forward(self, moments: list[Var], weight: Var | None, bias: Var | None, eps: float) -> list[Var]:
        """The result, the mean and the reciprocal of the deviation."""
        math, dtype = self._math, self._data.tensor.dtype
        mean = math.convert(moments[1], dtype)
        scale = math.convert(math.map("rsqrt.default", math.map("add.Scalar", moments[2], eps)), dtype)
        result = self._standardised(mean, scale)
        return [self._with("add.Tensor", self._with("mul.Tensor", result, weight), bias), mean, scale]

    def backward(self, gradient: Var, mean: Var, scale: Var, weight: Var | None) -> list[Var]:
        """The gradients of the data, the weight and the bias."""
        math, shape = self._math, self._data.tensor.shape
        reduced = tuple(1 if dim in self._dims else size for dim, size in enumerate(shape))
        mean, scale = (math.view(math.wide(var), reduced) for var in (mean, scale))
        gradient, standard = math.view(math.wide(gradient), shape), self._standardised(mean, scale)
        shared = [dim for dim, size in enumerate(self._affine) if size == 1]
        space = [dim for dim in self._dims if dim in shared]
        sums = [math.sum(var, space) for var in (math.map("mul.Tensor", gradient, standard), gradient)]
        count = product(shape[dim] for dim in self._dims)
        slope, offset = (
            math.map("div.Scalar", math.sum(self._with("mul.Tensor", var, weight), self._dims), count)
            for var in sums
        )
        centred = math.map("sub.Tensor", self._with("mul.Tensor", gradient, weight), offset)
        result = math.map("sub.Tensor", centred, math.map("mul.Tensor", standard, slope))
        return [math.map("mul.Tensor", result, scale), *(math.sum(var, shared) for var in sums)]

    def _standardised(self, mean: Var, scale: Var) -> Var:
        return self._math.map("mul.Tensor", self._math.map("sub.Tensor", self._data, mean), scale)

    def _with(self, name: str, value: Var, parameter: Argument) -> Var:
        math = self._math
        return (
            value
            if parameter is None
            else math.map(name, value, math.view(math.wide(parameter), self._affine))
        )


@_decomposes("aten.group_norm.default", lambda op: isinstance(op.args[0].tensor.shape[1], int))
def _group_norm(op: Op, math: Arithmetic) -> list[Var]:
    norm = _Norm.of_groups(math, *op.args[:2])
    return norm.forward(norm.moments(), *op.args[2:5])


@_decomposes("aten.native_group_norm.default", lambda op: isinstance(op.args[0].tensor.shape[1], int))
def _native_group_norm(op: Op, math: Arithmetic) -> list[Var]:
    norm = _Norm.of_groups(math, op.args[0], op.args[6])
    return norm.forward(norm.moments(), op.args[1], op.args[2], op.args[7])


@_decomposes(
    "aten.native_group_norm_backward.default", lambda op: isinstance(op.args[0].tensor.shape[1], int)
)
def _group_norm_backward(op: Op, math: Arithmetic) -> list[Var]:
    return _Norm.of_groups(math, op.args[1], op.args[8]).backward(op.args[0], *op.args[2:5])


@_decomposes("aten.instance_norm.default", lambda op: op.args[3] is None and op.args[4] is None)
def _instance_norm(op: Op, math: Arithmetic) -> list[Var]:
    _, channels, *space = op.args[0].tensor.shape
    norm = _Norm(math, op.args[0], range(2, 2 + len(space)), (1, channels, *[1] * len(space)))
    return norm.forward(norm.moments(), op.args[1], op.args[2], op.args[7])


@_decomposes("aten.layer_norm.default aten.native_layer_norm.default", lambda op: len(op.args[1]) > 1)
def _layer_norm(op: Op, math: Arithmetic) -> list[Var]:
    """Over one dimension alone its rows are short, and are better left whole."""
    shape = op.args[0].tensor.shape
    first = len(shape) - len(op.args[1])
    norm = _Norm(math, op.args[0], range(first, len(shape)), (*[1] * first, *shape[first:]))
    return norm.forward(norm.moments(), *op.args[2:5])


@_decomposes("aten.batch_norm.default aten.native_batch_norm.default", lambda op: op.args[5])
def _batch_norm(op: Op, math: Arithmetic) -> list[Var]:
    data, weight, bias, running_mean, running_variance, _, momentum, eps = op.args[:8]
    norm = _Norm.of_batch(math, data)
    count, mean, variance = moments = norm.moments()
    for running, value in (running_mean, mean), (running_variance, _unbiased(math, variance, count, 1)):
        if running is not None:
            latest = math.view(math.convert(value, running.tensor.dtype), running.tensor.shape)
            math.do("aten.lerp_.Scalar", running, latest, momentum)
    return norm.forward(moments, weight, bias, eps)


@_decomposes("aten.native_batch_norm_backward.default", lambda op: op.args[7])
def _batch_norm_backward(op: Op, math: Arithmetic) -> list[Var]:
    return _Norm.of_batch(math, op.args[1]).backward(op.args[0], op.args[5], op.args[6], op.args[2])
