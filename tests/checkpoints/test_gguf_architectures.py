"""Further architectures in GGUF files, against transformers."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_support import TYPES, tame_blocks
from memory_support import on_linux
from torch.testing import assert_close

import lastuse
from lastuse.memory.access import recipe_of

pytestmark = on_linux
WIDTH, WORDS = 64, 96
SQUARE, VECTOR, WIDE, NARROW = (WIDTH, WIDTH), (WIDTH,), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
COMMON = {
    "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": 2 * WIDTH, "block_count": 2,
    "attention.head_count": 2, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e4, "vocab_size": WORDS,
}  # fmt: skip
ATTENTION = {"attn_norm": VECTOR, **{f"attn_{name}": SQUARE for name in ("q", "k", "v", "output")}}
HEAD_NORMS = {"attn_q_norm": (32,), "attn_k_norm": (32,)}
DENSE = {"ffn_gate": WIDE, "ffn_up": WIDE, "ffn_down": NARROW}
BLOCK = ATTENTION | DENSE | {"ffn_norm": VECTOR}
EXPERTS = {
    "ffn_gate_inp": (4, WIDTH), "ffn_gate_inp_shexp": VECTOR,
    **{f"ffn_{name}_exps": (4, *SQUARE) for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": SQUARE for name in ("gate", "up", "down")},
}  # fmt: skip
DELTA = {
    "attn_norm": VECTOR, "post_attention_norm": VECTOR, "attn_qkv": (256, WIDTH), "attn_gate": WIDE,
    "ssm_alpha": (4, WIDTH), "ssm_beta": (4, WIDTH), "ssm_conv1d": (256, 4), "ssm_norm": (32,),
    "ssm_out": NARROW, "ssm_a": (4,), "ssm_dt.bias": (4,),
}  # fmt: skip
GATED = ATTENTION | HEAD_NORMS | {"attn_q": WIDE, "post_attention_norm": VECTOR}
QWEN35 = {
    "attention.key_length": 32, "full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 32,
    "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 128, "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
}  # fmt: skip
MIXTURE = {
    "expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": WIDTH,
    "expert_shared_feed_forward_length": WIDTH,
}  # fmt: skip
CONVOLVING = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (192, WIDTH), "shortconv.out_proj": SQUARE}
LONG_HEADS = {"attn_q_norm": (128,), "attn_k_norm": (128,), "attn_output": (WIDTH, 256)}
LONG_HEADS |= {f"attn_{name}": (256, WIDTH) for name in "qkv"}
NORMS = {"post_attention_norm": VECTOR, "post_ffw_norm": VECTOR}
# Each has its own metadata, and the shapes in its two layers.
ARCHITECTURES = {
    "qwen35": (QWEN35, [DELTA | DENSE, GATED | DENSE]),
    "qwen35moe": (QWEN35 | MIXTURE, [DELTA | EXPERTS, GATED | EXPERTS]),
    "lfm2": (
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
        [CONVOLVING | DENSE | {"attn_norm": VECTOR, "ffn_norm": VECTOR}, BLOCK | HEAD_NORMS],
    ),
    "qwen2": ({}, [BLOCK | {f"attn_{name}.bias": VECTOR for name in "qkv"}] * 2),
    "qwen3": ({"attention.key_length": 128}, [BLOCK | LONG_HEADS] * 2),
    "gemma2": ({"attention.key_length": 32}, [BLOCK | NORMS] * 2),
    "gemma3": ({"attention.key_length": 32}, [BLOCK | NORMS | HEAD_NORMS] * 2),
    "phi3": (
        {},
        [
            {"attn_norm": VECTOR, "ffn_norm": VECTOR, "attn_qkv": (192, WIDTH), "attn_output": SQUARE}
            | {"ffn_up": (256, WIDTH), "ffn_down": NARROW}
        ]
        * 2,
    ),
}


def write(path, architecture, kind):
    metadata, layers = ARCHITECTURES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny"), writer.add_token_list([f"w{number}" for number in range(WORDS)])
    writer.add_pad_token_id(0)
    for key, value in (COMMON | metadata).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    shapes = {
        "token_embd": (WORDS, WIDTH),
        "token_embd_norm" if architecture == "lfm2" else "output_norm": VECTOR,
    }
    shapes |= {f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()}
    for seed, (name, shape) in enumerate(shapes.items()):
        name += "" if name.endswith(("bias", "ssm_a")) else ".weight"
        if len(shape) > 1 and shape[-1] % 32 == 0:
            blocks = tame_blocks(kind, int(np.prod(shape[:-1])), shape[-1], seed)
            writer.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=TYPES[kind])
        else:
            values = np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)
            writer.add_tensor(name, -values if name.endswith("ssm_a") else values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("architecture", "kind"), [*((name, "Q8_0") for name in ARCHITECTURES), ("qwen35", "F16")]
)
@torch.no_grad()
def test_it_is_the_model_that_transformers_decodes_and_its_matrices_stay_in_the_file(
    tmp_path, architecture, kind
):
    write(tmp_path / "a.gguf", architecture, kind)
    options = {"gguf_file": "a.gguf", "dtype": torch.float32}
    model = lastuse.from_pretrained(tmp_path, **options)
    whole = {"quantization_config": transformers.GgufConfig(dequantize=True)}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options, **whole)
    assert type(model) is type(reference)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert all(recipe_of(item) for item in model.parameters() if item.numel() >= WIDTH * WIDTH)
    if architecture == "qwen35":  # whose heads are reordered in rows and in columns
        for name, width in (("in_proj_qkv", WIDTH), ("out_proj", 2 * WIDTH)):
            own, expected = (
                item.get_submodule(f"model.layers.0.linear_attn.{name}") for item in (model, reference)
            )
            assert_close(lastuse.compile(own)(x := torch.randn(3, width)), expected(x))
        lastuse.compile(own, x).save(tmp_path / "saved")
        assert_close(lastuse.load(tmp_path / "saved")(x), expected(x))
