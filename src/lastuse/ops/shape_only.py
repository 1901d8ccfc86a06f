"""The table of inputs that an operator takes only for their shape, strides, dtype or device.

A fact here says that no requested result depends on the input's data, so the planner may pass
uninitialised memory in its place. The facts are about strided tensors on `DEVICES`. The tests confirm
each one, on the devices at hand, by changing the data and comparing the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lastuse.internals import OpOverload, overload_name_of, schema_of
from lastuse.ops.registry import declared

# Other backends may differ: some find a pooling window's maximum again instead of using the indices.
DEVICES = frozenset({"cpu", "cuda", "meta"})

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments], Iterable[str]]


def shape_only_inputs(op: OpOverload, arguments: Arguments) -> frozenset[str]:
    """Return the tensor inputs whose data this call never reads.

    `arguments` holds the call's arguments by schema name; those left at their default may be missing.
    Any object may stand for a tensor. An option that is not a plain value yields no fact.
    """
    rule = rule_for(op)
    names = declared(op).shape_only.union(rule(arguments) if rule else ())
    return frozenset(name for name in names if arguments.get(name) is not None)


def rule_for(op: OpOverload) -> Rule | None:
    """Return the table's rule for one overload. Overloads that write to an argument have none."""
    if op.namespace != "aten":
        return None
    name = schema_of(op).name.removeprefix("aten::")
    rule = RULES.get(f"{name}.{overload_name_of(op)}") or RULES.get(name)
    return None if rule is None or schema_of(op).is_mutable else rule


def _always(name: str, operators: str) -> dict[str, Rule]:
    return dict.fromkeys(operators.split(), lambda arguments: (name,))


def _skipped(arguments: Arguments, gradient: int) -> bool:
    mask = arguments.get("output_mask")
    return isinstance(mask, list | tuple) and mask[gradient] is False


def _convolution(data: str) -> Rule:
    """The input's gradient reads only the weight, and the weight's only the input."""
    return lambda arguments: [name for name, i in (("weight", 0), (data, 1)) if _skipped(arguments, i)]


def _batch_norm(arguments: Arguments) -> Iterable[str]:
    """With fixed statistics the layer is affine, so only the weight's gradient reads the input."""
    return ("input",) if arguments.get("train") is False and _skipped(arguments, 1) else ()


def _random_relu(arguments: Arguments) -> Iterable[str]:
    return ("noise",) if arguments.get("training") is False else ()


def _product_without_addend(arguments: Arguments) -> Iterable[str]:
    beta = arguments.get("beta", 1)
    return ("self",) if isinstance(beta, int | float) and beta == 0 else ()


RULES: dict[str, Rule] = {
    **_always(
        "self",
        """
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        new_empty new_empty_strided new_zeros new_ones new_full fill bernoulli.p
        sym_size.int sym_stride.int sym_numel.default
        avg_pool2d_backward avg_pool3d_backward
        _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward
        fractional_max_pool2d_backward fractional_max_pool3d_backward
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
        nll_loss_backward nll_loss2d_backward gather_backward
        """,
    ),
    **_always("other", "expand_as view_as reshape_as type_as to.other"),
    **_always("input", "masked_select_backward cummaxmin_backward"),
    **_always("a", "_assert_tensor_metadata"),
    **_always("bias", "native_layer_norm_backward"),
    "is_same_size": lambda arguments: ("self", "other"),
    "convolution_backward": _convolution("input"),
    "_slow_conv2d_backward": _convolution("self"),
    "native_batch_norm_backward": _batch_norm,
    "rrelu_with_noise_backward": _random_relu,
    "addmm.default": _product_without_addend,
    "baddbmm.default": _product_without_addend,
}
