"""The readers of quantized weights, one for each method of quantization.

A reader is shown each key. If that has a weight's codes, it takes the weight's tensors out of the checkpoint
and returns the weight under its plain name. It raises `ValueError` for what is damaged or unknown.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastuse.checkpoints.planes import Plane, QuantizedParts, Rows, encoded_tensor, in_nibbles, unpacked

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)
_WORDS, _BYTES = (torch.int32,), (torch.uint8,)
_INDICES = (torch.int32, torch.int64)
_FP8 = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"}
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight rows of the weight, among a word's nibbles
_LONGEST_STATE = 1 << 12  # bytes of bitsandbytes' description of one weight


@dataclass
class Checkpoint:
    """The tensors that no reader has taken yet, and the configuration's `quantization_config`."""

    tensors: dict[str, Tensor]
    settings: Mapping[str, Any]

    def take(self, key: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """Remove and return a tensor, or raise `ValueError` unless it has one of `dtypes` and this shape.

        A size of None may be any, and so may the whole shape if none is given.
        """
        if (tensor := self.tensors.pop(key, None)) is None:
            raise ValueError(f"{key} is missing")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{key} has the dtype {tensor.dtype}, and lastuse lacks such an encoding")
        pairs = zip(shape, tensor.shape, strict=False)
        fits = len(shape) in (0, tensor.dim()) and all(wanted in (None, size) for wanted, size in pairs)
        if not fits or not tensor.numel():
            raise ValueError(f"{key} has the shape {list(tensor.shape)}, which does not fit")
        return tensor


def _fp8(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read 8-bit floats, with a scale for the tensor, for each row or for each block."""
    if checkpoint.tensors[key].dtype not in _FP8:
        return {}
    scales_key = f"{key}_scale_inv" if f"{key}_scale_inv" in checkpoint.tensors else f"{key}_scale"
    block = checkpoint.settings.get("weight_block_size")
    return {key: _bytes_on_grid(checkpoint, key, scales_key, [block] if block else [])}


def _compressed_tensors(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read integers that are packed into words along each row, or 8-bit integers or floats."""
    is_bytes = checkpoint.tensors[key].dtype in (torch.int8, *_FP8) and key.endswith("weight")
    if not is_bytes and not key.endswith("weight_packed"):
        return {}
    if (checkpoint.settings.get("transform_config") or {}).get("config_groups"):
        raise ValueError("it needs the rotations of a transform_config")
    groups = dict(checkpoint.settings["config_groups"]).values()
    schemes = [dict(dict(group)["weights"]) for group in groups if dict(group).get("weights")]
    blocks = [item["block_structure"] for item in schemes if item.get("block_structure")]
    blocks += [(1, item["group_size"]) for item in schemes if (item.get("group_size") or 0) > 0]
    weight = key.removesuffix("_packed")
    if not any(item.get("symmetric", True) for item in schemes) and (
        f"{weight}_zero_point" not in checkpoint.tensors
    ):
        raise ValueError(f"{weight}_zero_point is missing")
    is_reordered = all(item.get("actorder") in (True, "group", "dynamic") for item in schemes)
    if is_reordered and f"{weight}_g_idx" not in checkpoint.tensors:
        raise ValueError(f"{weight}_g_idx is missing")
    if is_bytes:
        return {key: _bytes_on_grid(checkpoint, key, f"{key}_scale", blocks)}
    widths = {item["num_bits"] for item in schemes if item.get("type", "int") == "int"}
    return {weight: _packed_rows(checkpoint, weight, blocks, widths)}


def _bytes_on_grid(
    checkpoint: Checkpoint, key: str, scales_key: str, blocks: Sequence[Sequence[int]]
) -> Tensor:
    codes = checkpoint.take(key, (torch.int8, *_FP8))
    scales = checkpoint.take(scales_key, _FLOATS)
    grid, planes = _Grid.of(codes.shape, scales, blocks), [Plane(codes), Plane(scales)]
    zeros = None
    if f"{key}_zero_point" in checkpoint.tensors:
        points = checkpoint.take(f"{key}_zero_point", (codes.dtype,), *scales.shape)
        if codes.dtype in _FP8 and points.float().any():
            raise ValueError("its floats have zero points")
        zeros = grid.floats(points)
    parts = QuantizedParts(
        _FP8.get(codes.dtype, "INT8"),
        _groups(checkpoint, f"{key}_g_idx", grid.groups()),
        partial(planes[0].bytes, 0),
        grid.floats(scales),
        zeros,
    )
    return encoded_tensor(parts, planes, codes.shape)


def _packed_rows(
    checkpoint: Checkpoint, key: str, blocks: Sequence[Sequence[int]], widths: Collection[int]
) -> Tensor:
    """Read packed integers, whose codes and zero points count from the lowest that their bits can hold."""
    words = checkpoint.take(f"{key}_packed", _WORDS, None, None)
    height, depth = checkpoint.take(f"{key}_shape", _INDICES, 2).tolist()
    fitting = [bits for bits in widths if 0 < bits <= 8 and words.shape == (height, _ceil(depth * bits, 32))]
    if len(fitting) != 1:
        raise ValueError(f"its words are not those of {height} by {depth} codes of the configuration's bits")
    (bits,), scales = fitting, checkpoint.take(f"{key}_scale", _FLOATS)
    grid, planes = _Grid.of((height, depth), scales, blocks), [Plane(words), Plane(scales)]
    points = checkpoint.tensors.get(zeros_key := f"{key}_zero_point")
    if points is not None and points.dtype in _WORDS and grid.block[0] == 1:
        packed = Plane(checkpoint.take(zeros_key, _WORDS, _ceil(height * bits, 32), grid.shape[1]))
        zeros: Rows = partial(_codes_along, packed, 0, bits)
    elif points is not None:
        signed = grid.floats(checkpoint.take(zeros_key, (torch.int8,), *scales.shape))
        zeros = lambda first, stop: signed(first, stop) + (1 << bits - 1)  # noqa: E731
    else:
        zeros = lambda first, stop: np.broadcast_to(1 << bits - 1, (stop - first, grid.shape[1]))  # noqa: E731
    groups = _groups(checkpoint, f"{key}_g_idx", grid.groups())
    parts = _unsigned(bits, groups, partial(planes[0].bytes, 0), grid.floats(scales), zeros)
    return encoded_tensor(parts, planes, (height, depth))


def _gptq(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read GPTQ, which has a column of words for each row.

    Its first format saves each zero point less one.
    """
    if not key.endswith(".qweight"):
        return {}
    settings, layer = checkpoint.settings, key.removesuffix(".qweight")
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise ValueError(f"lastuse lacks its format, {'marlin' if version == 'gptq' else version}")
    words = checkpoint.take(key, _WORDS, None, None)
    scales = checkpoint.take(f"{layer}.scales", _FLOATS, None, height := words.size(1))
    points = checkpoint.take(f"{layer}.qzeros", _WORDS, len(scales), None)
    bits, rest = divmod(32 * points.size(1), height)
    if rest or bits not in (2, 3, 4, 8) or 32 * len(words) % bits:
        raise ValueError(f"the shape of {layer}.qzeros does not fit it")
    depth = 32 * len(words) // bits
    size = depth if len(scales) == 1 else settings["group_size"]
    if f"{layer}.g_idx" not in checkpoint.tensors and (
        settings.get("desc_act") or size <= 0 or _ceil(depth, size) != len(scales)
    ):
        raise ValueError(f"{layer}.g_idx is missing")
    groups = _groups(checkpoint, f"{layer}.g_idx", np.arange(depth) // max(size, 1), len(scales))
    planes = codes, factors, zeros = Plane(words), Plane(scales), Plane(points)
    parts = _unsigned(
        bits,
        groups,
        lambda first, stop: _transposed_words(codes.bytes(1, first, stop)),
        lambda first, stop: factors.floats(1, first, stop).T,
        lambda first, stop: _codes_along(zeros, 1, bits, first, stop) + (version == "gptq") & (1 << bits) - 1,
    )
    return {f"{layer}.weight": encoded_tensor(parts, planes, (height, depth))}


def _awq(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read AWQ, which has a row of words for each column, with eight of the weight's rows shuffled in each
    word.
    """
    if not key.endswith(".qweight"):
        return {}
    settings, layer = checkpoint.settings, key.removesuffix(".qweight")
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings.get("backend") == "llm-awq" or settings.get("bits", 4) != 4:
        raise ValueError("lastuse reads only AWQ's format gemm, with 4 bits")
    words = checkpoint.take(key, _WORDS, None, None)
    depth, height = len(words), 8 * words.size(1)
    size = depth if settings.get("group_size", 128) <= 0 else settings.get("group_size", 128)
    scales = checkpoint.take(f"{layer}.scales", _FLOATS, _ceil(depth, size), height)
    points = checkpoint.take(f"{layer}.qzeros", _WORDS, len(scales), height // 8)
    planes = codes, factors, zeros = Plane(words), Plane(scales), Plane(points)

    def shuffled(
        plane: Plane, unpack: Callable[[np.ndarray], np.ndarray], first: int, stop: int
    ) -> np.ndarray:
        rows = np.arange(first, stop) - first // 8 * 8
        return unpack(plane.bytes(1, first // 8, _ceil(stop, 8))).T[rows // 8 * 8 + _AWQ_PLACES[rows % 8]]

    parts = QuantizedParts(
        "INT4",
        np.arange(depth) // size,
        partial(shuffled, codes, _paired_rows),
        lambda first, stop: factors.floats(1, first, stop).T,
        partial(shuffled, zeros, lambda packed: unpacked(packed, 4, 2 * packed.shape[1])),
    )
    return {f"{layer}.weight": encoded_tensor(parts, planes, (height, depth))}


def _paired_rows(packed: np.ndarray) -> np.ndarray:
    """From nibbles side by side to a byte for each column, with the nibbles of two rows."""
    even, odd = packed[0::2], packed[1::2]
    return np.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), -1).reshape(len(even), -1)


def _mxfp4(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read MXFP4, which has each expert's matrix in blocks of 32. The model has its transpose."""
    if not key.endswith("_blocks"):
        return {}
    name, blocks = key.removesuffix("_blocks"), checkpoint.take(key, _BYTES, None, None, None, 16)
    exponents = checkpoint.take(f"{name}_scales", _BYTES, *blocks.shape[:-1])
    depth = 32 * blocks.size(2)
    planes = codes, scales = Plane(blocks, depth // 2), Plane(exponents)
    parts = QuantizedParts("E2M1", np.arange(depth) // 32, partial(codes.bytes, 0), partial(scales.bytes, 0))
    return {name: encoded_tensor(parts, planes, (*blocks.shape[:2], depth)).transpose(1, 2)}


def _bitsandbytes(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Read bytes scaled by each row's largest magnitude, or nibbles in blocks that run through the rows."""
    for kind in ("nf4", "fp4"):
        if (state := f"{key}.quant_state.bitsandbytes__{kind}") in checkpoint.tensors:
            return {key: _in_4_bits(checkpoint, key, kind.upper(), checkpoint.take(state, _BYTES, None))}
    if checkpoint.tensors[key].dtype != torch.int8 or not key.endswith("weight"):
        return {}
    layer, codes = key.removesuffix("weight"), checkpoint.take(key, (torch.int8,), None, None)
    if checkpoint.tensors.pop(f"{layer}weight_format", torch.zeros(())).any():
        raise ValueError("its bytes are tiled for an old GPU")
    planes = Plane(codes), Plane(checkpoint.take(f"{layer}SCB", _FLOATS, len(codes)), 1)
    parts = QuantizedParts(
        "ABSMAX8", np.zeros(codes.size(1), int), partial(planes[0].bytes, 0), partial(planes[1].floats, 0)
    )
    return {key: encoded_tensor(parts, planes, codes.shape)}


def _in_4_bits(checkpoint: Checkpoint, key: str, kind: str, description: Tensor) -> Tensor:
    """Read NF4 or FP4, with each block as a row of its own. Nested scales are codes too."""
    state = json.loads(bytes(description[:_LONGEST_STATE].tolist()))
    shape, size = state["shape"], state["blocksize"]
    nested_size = state.get("nested_blocksize", 1)
    if not all(type(number) is int and number > 0 for number in (*shape, size, nested_size)):
        raise ValueError("its quant_state is damaged")
    packed, count = checkpoint.take(key, (torch.uint8, *_FLOATS[:3])), prod(shape)
    width, blocks = gcd(count, size), _ceil(count, size)
    if 2 * packed.nbytes != count or width % (2 * packed.element_size()):
        raise ValueError(f"its bytes are not those of the shape {shape}")
    checkpoint.take(f"{key}.quant_map", _FLOATS, 16)  # bitsandbytes goes by the name too
    is_nested = "nested_blocksize" in state
    absmax = Plane(checkpoint.take(f"{key}.absmax", _BYTES if is_nested else _FLOATS, blocks), 1)
    planes = [Plane(packed, width // 2 // packed.element_size()), absmax]
    scales: Rows = partial(absmax.floats, 0)
    if is_nested:
        values = Plane(checkpoint.take(f"{key}.nested_quant_map", _FLOATS, 256), 1).floats(0, 0, 256)[:, 0]
        planes += [Plane(checkpoint.take(f"{key}.nested_absmax", _FLOATS, _ceil(blocks, nested_size)), 1)]
        factors = partial(_repeated, partial(planes[-1].floats, 0), nested_size)
        offset = np.float32(state["nested_offset"])
        scales = lambda first, stop: values[absmax.bytes(0, first, stop)] * factors(first, stop) + offset  # noqa: E731
    parts = QuantizedParts(
        kind, np.zeros(width, int), partial(planes[0].bytes, 0), partial(_repeated, scales, size // width)
    )
    return encoded_tensor(parts, planes, shape)


@dataclass(frozen=True)
class _Grid:
    """The blocks of a matrix, or of each of several, that share a scale. The last block may be cut short."""

    matrix: tuple[int, int]
    block: tuple[int, int]
    is_shared: bool  # one scale serves all the matrices

    @staticmethod
    def of(shape: Sequence[int], scales: Tensor, blocks: Sequence[Sequence[int]]) -> _Grid:
        """Find the grid that fits `scales`: the whole matrix, a row, or one of the configuration's
        `blocks`.
        """
        if len(shape) < 2:
            raise ValueError("it is not a matrix")
        *outer, height, depth = shape
        for rows, columns in ((height, depth), (1, depth), *blocks):
            if not (type(rows) is type(columns) is int and rows > 0 and columns > 0):
                raise ValueError(f"the configuration has blocks of {rows} by {columns}")
            grid = _Grid((height, depth), (rows, columns), is_shared=scales.numel() == 1)
            if grid.is_shared or scales.shape == (*outer, *grid.shape):
                return grid
            if scales.dim() < len(shape) and _long_sizes(scales.shape) == _long_sizes((*outer, *grid.shape)):
                return grid
        raise ValueError(f"its scales have the shape {list(scales.shape)}, which does not fit")

    @property
    def shape(self) -> tuple[int, int]:
        return _ceil(self.matrix[0], self.block[0]), _ceil(self.matrix[1], self.block[1])

    def groups(self) -> np.ndarray:
        return np.arange(self.matrix[1]) // self.block[1]

    def floats(self, tensor: Tensor) -> Rows:
        """Return a reader of the weight's rows from a tensor that has one number for each block."""
        plane = Plane(tensor, self.shape[1])

        def rows(first: int, stop: int) -> np.ndarray:
            matrices, inside = np.divmod(np.arange(first, stop), self.matrix[0])
            return _picked(
                partial(plane.floats, 0),
                (0 if self.is_shared else matrices * self.shape[0]) + inside // self.block[0],
            )

        return rows


def _long_sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _ceil(whole: int, part: int) -> int:
    return -(-whole // part)


def _picked(rows: Rows, rising: np.ndarray) -> np.ndarray:
    return rows(int(rising[0]), int(rising[-1]) + 1).take(rising - rising[0], 0)


def _repeated(rows: Rows, times: int, first: int, stop: int) -> np.ndarray:
    return rows(first, stop) if times == 1 else _picked(rows, np.arange(first, stop) // times)


def _groups(checkpoint: Checkpoint, key: str, in_order: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return each column's group: from the tensor `key` if the columns were quantized out of order."""
    if key not in checkpoint.tensors:
        return in_order
    groups = Plane(checkpoint.take(key, _INDICES, len(in_order))).floats(0, 0, 1)[0].astype(int)
    if groups.min() < 0 or groups.max() >= (count or in_order[-1] + 1):
        raise ValueError(f"{key} names a group that has no scale")
    return groups


def _transposed_words(packed: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(packed.view(np.uint32).T).view(np.uint8)


def _codes_along(words: Plane, dim: int, bits: int, first: int, stop: int) -> np.ndarray:
    """Codes that are packed along a dimension of a plane, as rows. Each 32 of them fill whole words."""
    start = first - first % 32
    packed = words.bytes(dim, start * bits // 32, _ceil(stop * bits, 32))
    return unpacked(packed if dim else _transposed_words(packed), bits, stop - start)[:, first - start :].T


def _unsigned(bits: int, groups: np.ndarray, packed: Rows, scales: Rows, zeros: Rows) -> QuantizedParts:
    """Lay out codes of any width: in nibbles if they fit and each group fills its bytes, and else in
    bytes.
    """
    depth = len(groups)

    def each(first: int, stop: int) -> np.ndarray:
        return unpacked(packed(first, stop), bits, depth)

    if bits > 4 or (np.bincount(groups) % 2).any():
        return QuantizedParts(
            "INT8", groups, lambda *rows: each(*rows) ^ 128, scales, lambda *rows: zeros(*rows) - 128.0
        )
    if bits == 4:
        return QuantizedParts("INT4", groups, lambda *rows: packed(*rows)[:, : depth // 2], scales, zeros)
    return QuantizedParts("INT4", groups, lambda *rows: in_nibbles(each(*rows)), scales, zeros)


METHODS: dict[str, Callable[[Checkpoint, str], dict[str, Tensor]]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
}
