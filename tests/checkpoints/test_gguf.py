"""Models that run and train from GGUF files, against transformers on the decoded weights."""

import random
import struct

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_support import TYPES, WORDS, random_blocks, write_model
from memory_support import on_linux, unread
from native_support import count
from torch.testing import assert_close

import lastuse
from lastuse.checkpoints.gguf_files import read_gguf
from lastuse.ops import streamed

pytestmark = on_linux
PROMPT = torch.arange(40)[None] * 7 % WORDS


def both(path, dtype=torch.float32):
    options = {"gguf_file": path.name, "dtype": dtype}
    reference = transformers.AutoModelForCausalLM.from_pretrained(path.parent, **options)
    return lastuse.from_pretrained(path.parent, **options), reference


def assert_same_weights(model, reference):
    assert type(model) is type(reference)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def can_decode(kind):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return kind not in (TYPES.F32, TYPES.F16)


def one_tensor(path, blocks, kind):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("only", blocks, raw_dtype=kind)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return path


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("kind", [kind.name for kind in TYPES if can_decode(kind)])
def test_any_part_of_any_type_is_what_its_package_decodes(tmp_path, kind):
    blocks = random_blocks(kind, 12, 768)
    tensor = read_gguf(one_tensor(tmp_path / "a.gguf", blocks, TYPES[kind])).tensors["only"].float()
    expected = torch.from_numpy(gguf.dequantize(blocks, TYPES[kind]))
    for part in (np.s_[:], np.s_[3, 5:700], np.s_[2:9, 250:260], np.s_[4, 300]):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            assert_close(
                tensor.to(dtype)[part].read(), expected[part].to(dtype), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize(
    ("architecture", "types", "is_tied"),
    [
        ("llama", ("Q4_K", "Q6_K", "Q5_K"), False),
        ("llama", ("Q8_0", "Q4_1", "F16", "Q5_0", "BF16"), True),
        ("qwen3moe", ("Q4_0", "MXFP4"), False),
    ],
)
def test_a_model_generates_from_its_file_and_stays_encoded(tmp_path, architecture, types, is_tied):
    model, reference = both(write_model(tmp_path / "a.gguf", architecture, types, is_tied))
    assert_same_weights(model, reference)
    lastuse.apply(model, memory="auto")
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = model.generate(PROMPT, **options), reference.generate(PROMPT, **options)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert unread(model) >= {name for name, item in model.named_parameters() if item.dim() > 1}


@pytest.mark.parametrize("length", [1, 7, 40])
@torch.no_grad()
def test_bfloat16_is_as_near_to_float64_as_eager_is(tmp_path, monkeypatch, length):
    monkeypatch.setattr(streamed, "BLOCK_BYTES", 20_000)  # so that heads are cut
    path, tokens = write_model(tmp_path / "a.gguf"), PROMPT[:, :length]
    (model, reference), (_, exact) = both(path, torch.bfloat16), both(path, torch.float64)
    assert_same_weights(model, reference)
    truth = exact(tokens).logits
    error = ((fast := lastuse.compile(model))(tokens).logits - truth).norm()
    assert count(fast, "lastuse.streamed_product") == 15
    assert error <= 2 * (reference(tokens).logits - truth).norm()


@torch.no_grad()
def test_a_plan_counts_the_bytes_that_weights_have_in_their_file(tmp_path):
    path = write_model(tmp_path / "a.gguf")
    plan = lastuse.compile(lastuse.from_pretrained(tmp_path, gguf_file=path.name), PROMPT).plan
    assert 0.98 * path.stat().st_size < plan.process.pinned_bytes < path.stat().st_size


def test_an_adapter_trains_through_encoded_weights(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = []
    for base in both(write_model(tmp_path / "a.gguf")):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, config))
    lastuse.apply(models[0], train=True, memory="auto")
    for model in models:
        model(input_ids=PROMPT, labels=PROMPT).loss.backward()
    found, expected = ([item.grad for item in model.parameters() if item.requires_grad] for model in models)
    assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert any("down_proj" in name for name in unread(models[0]))
    merged, reference = (model.merge_and_unload() for model in models)
    assert_close(merged.state_dict(), reference.state_dict())


def test_a_split_file_is_one_model(tmp_path):
    _, reference = both(write_model(tmp_path / "whole.gguf"))
    write_model(tmp_path / "a.gguf", split_max_tensors=8)
    assert_same_weights(lastuse.from_pretrained(tmp_path, gguf_file="a-00001-of-00003.gguf"), reference)
    with pytest.raises(lastuse.UsageError, match="name the first"):
        lastuse.from_pretrained(tmp_path, gguf_file="a-00002-of-00003.gguf")
    (tmp_path / "a-00003-of-00003.gguf").unlink()
    with pytest.raises(lastuse.FormatError, match=r"a-00003-of-00003.gguf is missing"):
        lastuse.from_pretrained(tmp_path, gguf_file="a-00001-of-00003.gguf")


def test_a_tensor_that_the_model_would_ignore_is_refused(tmp_path):
    write_model(tmp_path / "a.gguf", extra=["blk.1.attn_q.bias"])
    with pytest.raises(lastuse.FormatError, match=r"no place for blk.1.attn_q.bias"):
        lastuse.from_pretrained(tmp_path, gguf_file="a.gguf")


def test_a_fault_in_a_tensor_names_it(tmp_path):
    data = one_tensor(tmp_path / "a.gguf", random_blocks("Q4_0", 2, 64), TYPES.Q4_0).read_bytes()
    at = data.index(b"only") + 8
    for damaged in (
        data[:-40],
        data[:at] + struct.pack("<Q", 63) + data[at + 8 :],
        data[:at] + struct.pack("<Q", 1 << 63) + data[at + 8 :],
        data[: at + 16] + struct.pack("<I", 999) + data[at + 20 :],
        data[: at + 16] + struct.pack("<I", TYPES.Q8_1) + data[at + 20 :],
    ):
        (path := tmp_path / f"{hash(damaged)}.gguf").write_bytes(damaged)
        with pytest.raises(lastuse.FormatError, match="only"):
            read_gguf(path)


def test_a_damaged_header_opens_or_is_a_format_error(tmp_path):
    data, draws, refused = write_model(tmp_path / "a.gguf").read_bytes(), random.Random(0), 0
    header = data.rindex(b"output.weight") + 48
    for number in range(150):
        at = draws.randrange(header)
        damaged = data[:at] if number % 5 == 0 else data[:at] + draws.randbytes(3) + data[at + 3 :]
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            read_gguf(path)
        except lastuse.FormatError:
            refused += 1
        path.unlink()
    assert refused > 100
