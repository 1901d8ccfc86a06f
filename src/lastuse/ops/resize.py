"""Adjust the arguments that give sizes or positions, in a call that now runs on a tile."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lastuse.ir.builder import Builder, dense
from lastuse.ir.nodes import Name, Op, Var, map_variables
from lastuse.ir.online import EXTREME
from lastuse.ir.operators import SUM, UPDATED, Axis
from lastuse.ir.sizes import Size, exact_quotient, normal
from lastuse.ir.types import TensorType, channels_last, dense_strides, tensor
from lastuse.ops import grouped
from lastuse.ops.overwrite import overwrite
from lastuse.ops.resample import RESAMPLE, RESAMPLE_BACKWARD
from lastuse.ops.resolve import argument_names, arguments, base_name
from lastuse.ops.rules.products import BY_PRODUCT
from lastuse.ops.rules.table import aligned_dim
from lastuse.ops.rules.windows import scales_of
from lastuse.ops.scratch import WANT_CONTIGUOUS

_RESULT_SHAPE = ("shape", "size", "input_sizes", "input_size")
_CONTIGUOUS = "aten.contiguous.default"
# These kernels read an operand as contiguous without looking, and a tile need not be.
_ASSUMED_CONTIGUOUS = {
    "_fused_rms_norm_backward": ("rstd",),
    "native_layer_norm_backward": ("mean", "rstd"),
    "adaptive_max_pool3d_backward": ("indices",),
    "fractional_max_pool2d_backward": ("indices",),
    "fractional_max_pool3d_backward": ("indices",),
    "_weight_norm_interface": ("v", "g"),
    "_weight_norm_interface_backward": ("grad_w", "saved_v", "saved_g", "saved_norms"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("hx",)),  # cuDNN's refuse any other
    "view_as_complex": ("self",),
    "_weight_int8pack_mm": ("self",),
    "_weight_int4pack_mm_for_cpu": ("self",),
}


def resize(tile: Op, axis: Axis, start: Size) -> list[Op]:
    """Return the operations that compute one tile, whose rows begin at `start`. See `Operators.resize`."""
    if UPDATED in axis.results:
        return [overwrite(tile, tile.args[0])]
    if tile.name in grouped.GROUPED:
        return grouped.on_tile(tile, axis, start)
    builder, given = Builder(tile.source), arguments(tile)
    packed = {
        name: map_variables(given[name], lambda var: builder.call(_CONTIGUOUS, dense(var.tensor), var))
        for name in _ASSUMED_CONTIGUOUS.get(base_name(tile.name), ())
    }
    # Whether these copy their input would otherwise change with its sizes, and their slots with it.
    name, first = next(iter(given.items()))
    if base_name(tile.name) in WANT_CONTIGUOUS and first.tensor.rank > 2 and _has_gaps(first.tensor):
        type_ = tensor(first.tensor.dtype, first.tensor.shape, first.tensor.device)
        packed[name] = builder.call(
            "aten.clone.default", type_, first, memory_format=Name("contiguous_format")
        )
    is_convolution = tile.name.startswith("aten.conv")
    for name in ("input", "grad_output") if is_convolution and axis.operands[0] == 0 else ():
        if name in given and _is_one_image_with_channels_last(given[name].tensor):
            packed[name] = _with_batch_stride(builder, given[name])
    call = _resized(_changed(tile, packed), axis, start)
    return [*builder.ops, *(_with_bias_once(call, axis, start) if is_convolution else [call])]


def _is_one_image_with_channels_last(type_: TensorType) -> bool:
    is_dense = type_.has_strides(dense_strides(type_.shape, channels_last(type_.rank)))
    return type_.rank > 3 and type_.shape[0] == 1 and is_dense and not type_.is_contiguous


def _with_batch_stride(builder: Builder, image: Var) -> Var:
    """The same view, with the stride that a larger batch would have.

    That reaches no element, but a convolution tells the layout by it, and would transpose the image.
    """
    type_, order = image.tensor, channels_last(image.tensor.rank)
    pixels = tensor(type_.dtype, tuple(type_.shape[dim] for dim in order), type_.device)
    turned = builder.call("aten.permute.default", pixels, image, order)
    turned = builder.call("aten.reshape.default", pixels, turned, pixels.shape)
    return builder.call("aten.permute.default", type_, turned, tuple(map(order.index, range(type_.rank))))


def _with_bias_once(tile: Op, axis: Axis, start: Size) -> list[Op]:
    """Count the bias in only the first tile. Cut by input channels, each would otherwise add all of it."""
    builder, given = Builder(tile.source), arguments(tile)

    def only_in_first(bias: Var, result: Var) -> Var:
        flag = tensor("bool", (), bias.tensor.device)
        is_later = builder.call("aten.full.default", flag, (), start, dtype=Name("bool"), device=flag.device)
        return builder.define(result, "aten.masked_fill.Scalar", bias, is_later, 0)

    if axis.results == (SUM,) and (bias := given["bias"]):
        first = only_in_first(bias, bias.with_type(dense(bias.tensor)))
        return [*builder.ops, _changed(tile, {"bias": first})]
    if axis.results[2:] == (SUM,) and axis.operands[0] is None:
        whole = tile.results[2].with_type(tile.results[2].type)
        only_in_first(whole, tile.results[2])
        return [replace(tile, results=(*tile.results[:2], whole)), *builder.ops]
    return [tile]


def _has_gaps(type_: TensorType) -> bool:
    return not type_.has_strides(dense(type_).strides)


def _resized(tile: Op, axis: Axis, start: Size) -> Op:
    given = arguments(tile)
    result = tile.results[0].type if tile.results else None
    dim = axis.results[0] if axis.results else None
    if "HxW" in given:
        return _changed(tile, {"N": given["input"].tensor.shape[0]})
    if tile.name.startswith("aten.conv"):
        return _changed(tile, _convolution_changes(tile, axis))
    if "upsample" in tile.name and axis.window is None and not {0, 1}.intersection(axis.results):
        return _resampling_of_rows(tile, dim if isinstance(dim, int) else axis.operands[0] or 0, start)
    if dim == EXTREME:
        return _changed(tile, {"first": normal(given["first"] + start)})
    if not isinstance(result, TensorType) or not isinstance(dim, int):
        return tile
    if given.get("is_causal") and dim == result.rank - 2:
        args = (given["query"], given["key"], given["value"], start, given.get("scale"))
        return Op("lastuse.causal_attention", args, {}, tile.results, tile.source)
    return _changed(tile, _changes(base_name(tile.name), given, result, dim, start))


def _resampling_of_rows(tile: Op, dim: int, start: Size) -> Op:
    """A call of an `upsample_*` operator, forward or backward, for its output's rows from `start` on."""
    given, operator = arguments(tile), base_name(tile.name)
    options = (given["output_size"], given.get("align_corners"), scales_of(tile), dim, start)
    args = (tile.args[0], operator.removesuffix("_backward"), *options)
    if operator.endswith("_backward"):
        return Op(RESAMPLE_BACKWARD, (*args, given["input_size"]), {}, tile.results, tile.source)
    return Op(RESAMPLE, (*args, tile.result.tensor.shape[dim]), {}, tile.results, tile.source)


def _convolution_changes(tile: Op, axis: Axis) -> dict[str, Any]:
    given, changes = arguments(tile), dict[str, Any]()
    output = (given.get("grad_output") or tile.results[0]).tensor
    if axis.groups:
        is_transposed = given.get("transposed") or "transpose" in tile.name
        channels = (output if is_transposed else given["input"].tensor).shape[1]
        changes["groups"] = exact_quotient(channels, given["weight"].tensor.shape[1])
    if given.get("bias_sizes") and given["output_mask"][2]:
        changes["bias_sizes"] = output.shape[1:2]
    return changes


def _changes(name: str, given: dict[str, Any], result: TensorType, dim: int, start: Size) -> dict[str, Any]:
    if name in ("tril", "triu", "lastuse.causal_attention") and dim == result.rank - 2:
        key = "offset" if "offset" in given else "diagonal"
        return {key: normal(given[key] + start)}
    if name in ("cdist", "_cdist_forward") and dim >= result.rank - 2 and not given["compute_mode"]:
        return {"compute_mode": BY_PRODUCT}
    if name == "col2im":
        return {"output_size": result.shape[-2:]}
    if name == "affine_grid_generator":
        return {"size": (result.shape[0], *given["size"][1:])}
    if name == "repeat" and _is_broadcast(given["self"], dim, result):
        return {"repeats": (*given["repeats"][:dim], result.shape[dim], *given["repeats"][dim + 1 :])}
    if "upsample" in name and given.get("output_size") and "input_size" not in given:
        return {"output_size": result.shape[2:]}
    return {key: result.shape for key in _RESULT_SHAPE if isinstance(given.get(key), tuple)}


def _is_broadcast(var: Var, dim: int, result: TensorType) -> bool:
    return aligned_dim(var, dim, result.shape) is None


def _changed(op: Op, changes: dict[str, Any]) -> Op:
    if not changes:
        return op
    names = argument_names(op.name)
    return replace(op, args=tuple(changes.get(name, arg) for name, arg in zip(names, op.args, strict=False)))
