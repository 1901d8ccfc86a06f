"""Large checkpoints with random weights, written a tensor at a time so that no process holds one whole."""

import json
from math import prod
from pathlib import Path

import numpy as np
import platformdirs
import torch
import transformers
from process import new_process
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from lastuse.support.files import replacing

SHARD_BYTES = 500_000_000
CONFIGS = {
    "llama-1b": transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=32000,
    ),
    "llama-7b": transformers.LlamaConfig(),
    "mixture": transformers.MixtralConfig(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=8, num_attention_heads=16
    ),
}
HOME = Path(platformdirs.user_cache_dir("lastuse-benchmarks"))


def in_another_process(writer, *arguments):
    """So that writing a checkpoint does not count in the peak of the process that is measured."""
    with new_process() as process:
        process.submit(writer, *arguments).result()


def folder_of(name):
    """In bfloat16, in the user's cache folder. It is written on first use."""
    folder = HOME / name
    if not (folder / "config.json").exists():
        in_another_process(write, CONFIGS[name], folder)
    return folder


def saved_state(model):
    """The path of a state_dict for a model on the meta device."""
    path = HOME / "plain-module.pt"
    if not path.exists():
        shapes = {key: item.shape for key, item in model.state_dict().items()}
        in_another_process(write_state, shapes, path)
    return path


def write_state(shapes, path):
    torch.manual_seed(0)
    with replacing(path) as file:
        torch.save({key: torch.randn(shape) / 48 for key, shape in shapes.items()}, file)


def write(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {key: item.shape for key, item in revert_weight_conversion(model, model.state_dict()).items()}
    shards, size = [[]], 0
    for key, shape in shapes.items():
        if (size := size + 2 * shape.numel()) > SHARD_BYTES:
            shards, size = [*shards, []], 2 * shape.numel()
        shards[-1].append(key)
    torch.manual_seed(0)
    shard_of = {}
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({key: weight(shapes[key], config) for key in keys}, folder / name, {"format": "pt"})
        shard_of |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)


def weight(shape, config):
    """As transformers starts one: a norm's is ones."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return torch.empty(shape).normal_(0, config.initializer_range).bfloat16()


def encoded_mixture():
    """The path of a mixture of 12 GB with the types of Q4_K_M: 32 layers of Qwen3-30B-A3B's shapes."""
    path = HOME / "mixture-Q4_K_M.gguf"
    if not path.exists():
        in_another_process(write_encoded, path)
    return path


def write_encoded(path, layers=32, width=2048, hidden=768, experts=128, words=32000):
    import gguf

    vectors = {"output_norm": width}
    matrices = {"token_embd": ("Q4_K", words, width), "output": ("Q6_K", words, width)}
    for layer in range(layers):
        finer = "Q4_K" if layer % 2 else "Q6_K"
        lengths = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": 128, "attn_k_norm": 128}
        shapes = {
            "attn_q": ("Q4_K", 4096, width),
            "attn_k": ("Q4_K", 512, width),
            "attn_v": (finer, 512, width),
            "attn_output": ("Q4_K", width, 4096),
            "ffn_gate_inp": ("F32", experts, width),
            "ffn_gate_exps": ("Q4_K", experts, hidden, width),
            "ffn_up_exps": ("Q4_K", experts, hidden, width),
            "ffn_down_exps": (finer, experts, width, hidden),
        }
        vectors |= {f"blk.{layer}.{name}": length for name, length in lengths.items()}
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}
    HOME.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(draft := path.with_suffix(".draft"), "qwen3moe")
    writer.add_block_count(layers), writer.add_context_length(4096), writer.add_vocab_size(words)
    writer.add_embedding_length(width), writer.add_feed_forward_length(3 * width), writer.add_key_length(128)
    writer.add_head_count(32), writer.add_head_count_kv(4), writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(experts), writer.add_expert_used_count(8)
    writer.add_token_list([f"w{number}" for number in range(words)])
    tensors = {name: ("F32", length) for name, length in vectors.items()} | matrices
    for name, (kind, *shape) in tensors.items():
        type_ = gguf.GGMLQuantizationType[kind]
        size = prod(gguf.quant_shape_to_byte_shape(shape, type_))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, type_)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for kind, *shape in tensors.values():
        writer.write_tensor_data(random_blocks(kind, shape, random))
    writer.close()
    draft.replace(path)


def random_blocks(kind, shape, random):
    """Random bytes, with scales that make the values small and their mean zero."""
    if kind == "F32":
        return (
            np.ones(shape, np.float32)
            if len(shape) == 1
            else random.normal(0, 0.02, shape).astype(np.float32)
        )
    size, scales, at = {"Q4_K": (144, [1e-4, 7.5e-4], 0), "Q6_K": (210, [2e-5], 208)}[kind]
    blocks = random.bit_generator.random_raw(prod(shape) // 256 * size // 8).view(np.uint8).reshape(-1, size)
    blocks[:, at : at + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks
