"""The table of elementwise operators that can write their result over their first operand.

Each reads an element and writes it at the same position. Tests hold each to its plain form. The planner
knows every type, so it may overwrite with any overload. A counted program learns its types as it runs, so it
overwrites only with the overloads listed here.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InPlace:
    """An overload's in-place kernel, and whether it gives integers for integers."""

    kernel: str
    keeps_integers: bool


@dataclass(frozen=True)
class _Row:
    """A group of ATen operators, by base name, that have the same properties."""

    names: str
    overloads: tuple[str, ...] = ()  # those that a counted program overwrites with
    keeps_integers: bool = False
    in_place_overload: str | None = None  # where it is not named as the plain one is
    planned: bool = True


_TABLE = (
    _Row("add sub mul", ("Tensor", "Scalar"), keeps_integers=True),
    _Row("neg abs relu clamp clamp_min clamp_max", ("default",), keeps_integers=True),
    _Row("div", ("Tensor", "Scalar")),
    _Row("pow", ("Tensor_Scalar",), in_place_overload="Scalar"),
    _Row("addcmul addcdiv exp expm1 log log1p log2 sqrt rsqrt reciprocal square", ("default",)),
    _Row("sin cos tan tanh sigmoid erf floor ceil sign", ("default",)),
    _Row("gelu silu leaky_relu elu hardtanh hardswish mish", ("default",)),
    _Row("round", ("default",), planned=False),
    _Row("exp2 log10 trunc relu6 selu celu hardsigmoid masked_fill bitwise_not bitwise_and bitwise_or"),
)

# For the planner, by base name.
PLANNED_IN_PLACE = frozenset(name for row in _TABLE if row.planned for name in row.names.split())
# For counted programs, by the plain overload's full name.
IN_PLACE = {
    f"aten.{name}.{overload}": InPlace(
        f"aten.{name}_.{row.in_place_overload or overload}", row.keeps_integers
    )
    for row in _TABLE
    for name in row.names.split()
    for overload in row.overloads
}
# These can write over their second operand too.
COMMUTATIVE = frozenset({"aten.add.Tensor", "aten.mul.Tensor"})
