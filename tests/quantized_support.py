"""Weights in the layouts of quantized safetensors, each with what its reference decodes, and tiny models.

The references are transformers, compressed-tensors and bitsandbytes. GPTQ's and AWQ's packages do not run
beside this torch, so those layouts are written here from the codes.
"""

import json
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from hf_support import llama


class Written(NamedTuple):
    """One layer's tensors, the configuration's `quantization_config`, and the weight in the scales' dtype."""

    tensors: dict
    settings: dict
    weight: torch.Tensor


def any_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def small(*shape, dtype, most):
    return ((torch.rand(shape) + 1) * most / 2 * torch.randn(shape).sign()).to(dtype)


def floats_of_8_bits(height, depth, dtype=torch.float8_e4m3fn):
    codes = any_bytes(height, depth).view(dtype)
    return codes.float().nan_to_num(0, 0, 0).to(dtype)


def fp8(height, depth, block=(16, 64), dtype=torch.float8_e4m3fn):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    grid = (-(-height // block[0]), -(-depth // block[1])) if block else ()
    codes, scales = floats_of_8_bits(height, depth, dtype), small(*grid, dtype=torch.float32, most=1e-3)
    padded = torch.zeros(grid[0] * block[0], grid[1] * block[1]) if block else torch.zeros(height, depth)
    padded[:height, :depth] = codes.float()
    weight = Fp8Dequantize(None)._dequantize_one(padded, scales)[:height, :depth]
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tensors = {"weight": codes, "weight_scale_inv": scales, "activation_scale": torch.ones(())}
    return Written(tensors, settings, weight)


def compressed(height, depth, dtype=torch.bfloat16, is_packed=True, **weights):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor

    scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    args, compressor = (
        scheme.weights,
        PackedQuantizationCompressor if is_packed else NaiveQuantizationCompressor,
    )
    block = args.block_structure or (1, args.group_size or depth)
    grid = (1,) if args.strategy == "tensor" else (-(-height // block[0]), -(-depth // block[1]))
    most = 448 if args.type == "float" else 1 << args.num_bits - 1
    state = {"weight": torch.randn(height, depth, dtype=dtype) / 20}
    state["weight_scale"] = small(*grid, dtype=dtype, most=0.1 / most).abs()
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-most, most, grid, dtype=torch.int8)
    tensors = compressor.compress(state, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    return Written(tensors, settings, compressor.decompress(tensors, scheme)["weight"])


def in_words(codes, bits):
    """Each row's codes one after another, from the lowest bit of its first word."""
    each = codes.numpy()[..., None] >> np.arange(bits) & 1
    packed = np.packbits(each.reshape(len(codes), -1), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def gptq(height, depth, bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    groups = torch.arange(depth) // (depth if group_size < 0 else group_size)
    groups, count = groups[torch.randperm(depth)] if desc_act else groups, int(groups.max()) + 1
    codes, zeros = torch.randint(1 << bits, (height, depth)), torch.randint(1 << bits, (count, height))
    scales = small(count, height, dtype=torch.float16, most=0.2 / (1 << bits))
    tensors = {
        "qweight": in_words(codes, bits).T,
        "qzeros": in_words(zeros - int(checkpoint_format == "gptq"), bits),
        "scales": scales,
        "g_idx": groups.int(),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    weight = scales[groups].T * (codes - zeros[groups].T)
    return Written(tensors, settings | {"checkpoint_format": checkpoint_format}, weight)


def awq(height, depth, group_size=64):
    codes, zeros = torch.randint(16, (depth, height)), torch.randint(16, (depth // group_size, height))
    scales, groups = small(*zeros.shape, dtype=torch.float16, most=0.01), torch.arange(depth) // group_size
    evens_first = torch.arange(height).view(-1, 4, 2).transpose(1, 2).flatten()
    tensors = {"qweight": in_words(codes[:, evens_first], 4), "qzeros": in_words(zeros[:, evens_first], 4)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Written(tensors | {"scales": scales}, settings, ((codes - zeros[groups]) * scales[groups]).T)


def in_4_bits(height, depth, **options):
    functions = pytest.importorskip("bitsandbytes").functional
    packed, state = functions.quantize_4bit(
        torch.randn(height, depth) / 20, **{"quant_type": "nf4"} | options
    )
    tensors = {"weight": packed} | {f"weight.{key}": item for key, item in state.as_dict(packed=True).items()}
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    decoded = functions.dequantize_4bit(packed, state)
    if state.quant_type == "fp4":  # code 8 is +0 in its table and its AVX-512 kernel, but -0 in its plain one
        decoded[decoded == 0] = 0
    return Written(tensors, settings, decoded)


def in_8_bits(height, depth):
    functions = pytest.importorskip("bitsandbytes").functional
    codes, sizes = any_bytes(height, depth).view(torch.int8), small(height, dtype=torch.float32, most=0.1)
    tensors = {"weight": codes, "SCB": sizes, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return Written(tensors, {"load_in_8bit": True}, functions.int8_vectorwise_dequant(codes, sizes))


def save(path, tensors):
    safetensors.torch.save_file({key: item.contiguous().clone() for key, item in tensors.items()}, path)
    return path


def write_model(folder, write, model=None, edit=lambda tensors, settings: None, **options):
    """Quantize a model's linear layers but its head. Returns it with the decoded weights."""
    model = model or llama(hidden_size=128, intermediate_size=256, initializer_range=0.05)
    tensors = model.state_dict()
    for path, layer in model.base_model.named_modules(prefix=model.base_model_prefix):
        if (kind := type(layer).__name__) in ("Linear", "Conv1D"):
            weight = layer.weight.data if kind == "Linear" else layer.weight.data.T
            written = write(*weight.shape, **options)
            weight.copy_(written.weight)
            del tensors[f"{path}.weight"]
            tensors |= {f"{path}.{key}": item for key, item in written.tensors.items()}
    edit(tensors, written.settings)
    save(folder / "model.safetensors", tensors)
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": written.settings}))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(written.weight.dtype)
    return model
