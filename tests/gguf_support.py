"""Random blocks of GGUF's types, and tiny models in such files."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
WIDTH, WORDS, HEADS, EXPERTS = 256, 96, 4, 4


def random_blocks(name, rows, columns, seed=0):
    """Any bytes at all, with a row for each row of the matrix."""
    elements, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    return np.random.default_rng(seed).integers(256, size=(rows, columns // elements * size), dtype=np.uint8)


def tame_blocks(name, rows, columns, seed=0):
    """Random blocks whose values are all small."""
    elements, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    if name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_1", "MXFP4"):
        values = np.random.default_rng(seed).normal(0, 0.05, (rows, columns)).astype(np.float32)
        return gguf.quantize(values, TYPES[name])
    blocks = random_blocks(name, rows * columns // elements, elements, seed)
    halves = {"Q4_K": [1e-4, 8e-4], "Q5_K": [5e-5, 8e-4], "Q6_K": [2e-5]}[name]
    at = size - 2 if name == "Q6_K" else 0
    blocks[:, at : at + 2 * len(halves)] = np.array(halves, np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_model(path, architecture="llama", types=("Q4_K", "Q6_K"), is_tied=False, extra=(), **splitting):
    """Two layers, whose matrices take the types in turn."""
    writer, seeds = gguf.GGUFWriter(path, architecture, **splitting), iter(range(1000))
    writer.add_name("tiny")
    writer.add_block_count(2), writer.add_context_length(512), writer.add_vocab_size(WORDS)
    writer.add_embedding_length(WIDTH), writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(HEADS), writer.add_head_count_kv(HEADS // 2), writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"w{number}" for number in range(WORDS)])

    def matrix(name, *shape):
        kind = types[(seed := next(seeds)) % len(types)]
        blocks = tame_blocks(kind, int(np.prod(shape[:-1])), shape[-1], seed)
        writer.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=TYPES[kind])

    def vector(name, length):
        writer.add_tensor(
            name, np.random.default_rng(next(seeds)).uniform(0.5, 1.5, length).astype(np.float32)
        )

    matrix("token_embd", WORDS, WIDTH), vector("output_norm.weight", WIDTH)
    for layer in ("blk.0", "blk.1"):
        vector(f"{layer}.attn_norm.weight", WIDTH), vector(f"{layer}.ffn_norm.weight", WIDTH)
        for name, rows in (("q", WIDTH), ("k", WIDTH // 2), ("v", WIDTH // 2), ("output", WIDTH)):
            matrix(f"{layer}.attn_{name}", rows, WIDTH)
        if architecture == "qwen3moe":
            (
                vector(f"{layer}.attn_q_norm.weight", WIDTH // HEADS),
                vector(f"{layer}.attn_k_norm.weight", WIDTH // HEADS),
            )
            matrix(f"{layer}.ffn_gate_inp", EXPERTS, WIDTH)
            (
                matrix(f"{layer}.ffn_gate_exps", EXPERTS, 768, WIDTH),
                matrix(f"{layer}.ffn_up_exps", EXPERTS, 768, WIDTH),
            )
            matrix(f"{layer}.ffn_down_exps", EXPERTS, WIDTH, 768)
        else:
            matrix(f"{layer}.ffn_gate", 2 * WIDTH, WIDTH), matrix(f"{layer}.ffn_up", 2 * WIDTH, WIDTH)
            matrix(f"{layer}.ffn_down", WIDTH, 2 * WIDTH)
    if architecture == "qwen3moe":
        (
            writer.add_expert_count(EXPERTS),
            writer.add_expert_used_count(2),
            writer.add_key_length(WIDTH // HEADS),
        )
    if not is_tied:
        matrix("output", WORDS, WIDTH)
    for name in extra:
        vector(name, WIDTH)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return path
