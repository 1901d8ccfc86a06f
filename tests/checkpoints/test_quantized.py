"""Models that run and train from quantized safetensors, against eager on what each reference decodes."""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from hf_support import gpt2, llama, prompts
from memory_support import on_linux, unread
from quantized_support import any_bytes, awq, compressed, fp8, gptq, in_4_bits, in_8_bits, save, write_model
from torch import nn
from torch.testing import assert_close

import lastuse
from lastuse.checkpoints import planes
from lastuse.checkpoints.quantized import plain_state_dict
from lastuse.checkpoints.reading import read_checkpoint
from lastuse.memory.access import recipe_of

pytestmark = on_linux
PROMPT = prompts(1, 20)["input_ids"]
GENERATING = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
w4a16 = partial(compressed, num_bits=4, strategy="group", group_size=128)
w8a8 = partial(compressed, is_packed=False, num_bits=8, strategy="channel")
LAYOUTS = {
    "fp8 blocks": fp8,
    "fp8 blocks cut short": partial(fp8, block=(40, 256)),
    "fp8 tensor": partial(fp8, block=None),
    "fp8 e5m2": partial(fp8, dtype=torch.float8_e5m2),
    "compressed fp8 tensor": partial(w8a8, type="float", strategy="tensor"),
    "compressed fp8 channel": partial(w8a8, type="float"),
    "compressed fp8 blocks": partial(w8a8, type="float", strategy="block", block_structure=[64, 128]),
    "w8a8": w8a8,
    "w8a8 asymmetric": partial(w8a8, symmetric=False),
    "w4a16": w4a16,
    "w4a16 asymmetric": partial(w4a16, symmetric=False, group_size=32, dtype=torch.float16),
    "w4a16 small groups": partial(w4a16, group_size=16, dtype=torch.float32),
    "w4a16 channel": partial(compressed, num_bits=4, strategy="channel"),
    "w8a16": partial(w4a16, num_bits=8, symmetric=False),
    "w3a16": partial(w4a16, num_bits=3, symmetric=False),
    "w6a16": partial(w4a16, num_bits=6),
    "gptq": gptq,
    "gptq v2": partial(gptq, checkpoint_format="gptq_v2", group_size=-1),
    "gptq act-order": partial(gptq, desc_act=True, group_size=128),
    "gptq last group cut short": partial(gptq, desc_act=True, group_size=256),
    "gptq 2 bits": partial(gptq, bits=2),
    "gptq 3 bits": partial(gptq, bits=3, desc_act=True),
    "gptq 8 bits": partial(gptq, bits=8, group_size=64, desc_act=True),
    "awq": awq,
    "nf4": in_4_bits,
    "nf4 double": partial(in_4_bits, compress_statistics=True),
    "nf4 long blocks": partial(in_4_bits, blocksize=256, quant_storage=torch.bfloat16),
    "fp4": partial(in_4_bits, quant_type="fp4"),
    "int8": in_8_bits,
}


def some(*names):
    return pytest.mark.parametrize("write", [LAYOUTS[name] for name in names], ids=names)


def assert_same_bits(found, expected):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    assert torch.equal(
        *(item.new_empty(item.shape).copy_(item).view(torch.uint8) for item in (found, expected))
    )


def opened(path, tensors, settings):
    saved = read_checkpoint(save(path, {f"only.{key}": item for key, item in tensors.items()}))
    (weight,) = plain_state_dict(
        saved, {"quant_method": "bitsandbytes"} | settings, nn.Module(), "a"
    ).values()
    return weight


@some(*LAYOUTS)
def test_any_part_of_a_weight_is_what_its_reference_decodes(tmp_path, monkeypatch, write):
    monkeypatch.setattr(planes, "_AT_ONCE_BYTES", 3000)
    torch.manual_seed(0)
    tensors, settings, expected = write(96, 384)
    weight = opened(tmp_path / "a.safetensors", tensors, settings).to(expected.dtype)
    (record,) = recipe_of(weight).records
    assert record.nbytes < 1.5 * weight.numel()
    for _ in ("from the file", "pinned"):
        for part in (np.s_[:], np.s_[3, 5:300], np.s_[29:70, 250:260], np.s_[95:, 383:]):
            assert_same_bits(weight[part].read(), expected[part])
        record.pin()
    decoded = record.encoding.decode(record.pinned.view(-1, record.encoding.block_bytes))
    assert_same_bits(decoded.view(96, 384).to(expected.dtype), expected)


def test_blocks_of_4_bits_may_run_through_the_rows_and_end_early(tmp_path):
    tensors, settings, expected = in_4_bits(5, 36, compress_statistics=True)
    assert_same_bits(opened(tmp_path / "a.safetensors", tensors, settings).read(), expected)


def test_random_blocks_of_mxfp4_are_what_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = any_bytes(4, 64, 8, 16), (torch.arange(2048) % 256).byte().view(4, 64, 8)
    tensors = {"up_blocks": blocks, "up_scales": scales}
    weight = opened(tmp_path / "a.safetensors", tensors, {"quant_method": "mxfp4"})
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_bits(weight.to(dtype).read(), convert_moe_packed_tensors(blocks, scales, dtype=dtype))


@some("fp8 blocks", "w8a8", "w4a16", "gptq act-order", "awq", "nf4 double", "int8")
def test_a_model_generates_from_its_files_and_stays_encoded(tmp_path, write):
    reference = write_model(tmp_path, write)
    model = lastuse.from_pretrained(tmp_path, dtype=reference.dtype)
    assert type(model) is type(reference) and not hasattr(model.config, "quantization_config")
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    model = lastuse.from_pretrained(tmp_path, dtype=torch.float32)
    reference.float().load_state_dict(model.state_dict())
    lastuse.apply(model, memory="auto")
    found, expected = model.generate(PROMPT, **GENERATING), reference.generate(PROMPT, **GENERATING)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert unread(model) >= {name for name, item in model.named_parameters() if item.dim() > 1}
    (record,) = recipe_of(model.model.layers[0].mlp.up_proj.weight).records
    assert record.pinned.nbytes < 1.2 * record.count


@some("gptq", "int8")
def test_the_transposed_layers_of_gpt2_are_turned_back(tmp_path, write):
    reference = write_model(tmp_path, write, gpt2(n_embd=64))
    model = lastuse.from_pretrained(tmp_path, dtype=reference.dtype)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def mixture(cls, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = cls.config_class(
        vocab_size=61, num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, **sizes, **options
    )
    return cls(config)


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
@torch.no_grad()
def test_a_mixture_is_the_one_that_transformers_decodes(tmp_path, method):
    torch.manual_seed(0)
    if method == "mxfp4":
        mixture(transformers.GptOssForCausalLM, head_dim=32).save_pretrained(tmp_path)
    else:
        mixture(transformers.MixtralForCausalLM).save_pretrained(tmp_path)
    tensors, settings = {}, {"quant_method": method, "dequantize": True}
    for key, item in read_checkpoint(tmp_path).items():
        if "experts" not in key or key.endswith("bias"):
            tensors[key] = item.read()
        elif method == "mxfp4":
            tensors[f"{key}_blocks"] = any_bytes(4, item.size(2), 2, 16)
            tensors[f"{key}_scales"] = any_bytes(4, item.size(2), 2) % 4 + 120
        else:
            codes, scales, _ = (written := fp8(*item.shape)).tensors.values()
            tensors |= {key: codes, f"{key}_scale_inv": scales}
            settings |= written.settings
    save(tmp_path / "model.safetensors", tensors)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = lastuse.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    for tokens in (PROMPT, PROMPT[:, :1]):
        assert_close(lastuse.compile(model)(tokens).logits, reference(tokens).logits, rtol=1e-4, atol=1e-4)
    experts = model.model.layers[0].mlp.experts
    assert all(recipe_of(item).encoded_size < 1.1 for item in (experts.gate_up_proj, experts.down_proj))


@pytest.mark.filterwarnings("ignore:The PEFT config")
@some("nf4 double", "gptq act-order")
def test_an_adapter_trains_through_encoded_weights_and_merges(tmp_path, write):
    reference, base = write_model(tmp_path, write).float(), lastuse.from_pretrained(tmp_path, dtype="float32")
    reference.load_state_dict(base.state_dict())
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = []
    for model in (base, reference):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config))
    lastuse.apply(models[0], train=True, memory="auto")
    for model in models:
        model(input_ids=PROMPT, labels=PROMPT).loss.backward()
    found, expected = ([item.grad for item in model.parameters() if item.requires_grad] for model in models)
    assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert any("down_proj" in name for name in unread(models[0]))
    merged, reference = (model.merge_and_unload() for model in models)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(type(merged).from_pretrained(tmp_path / "merged").state_dict(), reference.state_dict())


LAYER = "model.layers.0.mlp.up_proj"


def changed(name, change):
    return lambda tensors, settings: tensors.update(
        {f"{LAYER}.{name}": change(tensors.get(f"{LAYER}.{name}"))}
    )


def dropped(name):
    return lambda tensors, settings: tensors.pop(f"{LAYER}.{name}")


def configured(**changes):
    return lambda tensors, settings: settings.update(changes)


def out_of_order(tensors, settings):
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"


STATE = "weight.quant_state.bitsandbytes__nf4"
FAULTS = {
    "no scales": (fp8, dropped("weight_scale_inv"), f"{LAYER}.weight_scale is missing"),
    "other blocks": (fp8, changed("weight_scale_inv", lambda old: old[::2]), f"{LAYER}.weight of"),
    "codes of 4 bits": (fp8, changed("weight", lambda old: old.view(torch.int8)), f"{LAYER}.weight of"),
    "no such group": (gptq, changed("g_idx", lambda old: old + 1), f"{LAYER}.g_idx names a group"),
    "no groups": (LAYOUTS["gptq act-order"], dropped("g_idx"), f"{LAYER}.g_idx is missing"),
    "few zeros": (gptq, changed("qzeros", lambda old: old[:, 1:]), f"{LAYER}.qzeros"),
    "marlin": (gptq, configured(checkpoint_format="marlin"), "proj.qweight of .* marlin"),
    "a bias": (gptq, changed("bias", lambda old: torch.ones(256)), f"no place for {LAYER}.bias"),
    "gemv": (awq, configured(version="gemv"), "proj.qweight of .* gemm"),
    "another method": (awq, configured(quant_method="aqlm"), "proj.qweight of .* aqlm"),
    "a huge shape": (w4a16, changed("weight_shape", lambda old: old << 40), f"{LAYER}.weight_packed of"),
    "a further scale": (w4a16, changed("weight_global_scale", lambda old: torch.ones(1)), "global_scale"),
    "no order": (w4a16, out_of_order, "proj.weight_g_idx is missing"),
    "no zeros": (LAYOUTS["w8a8 asymmetric"], dropped("weight_zero_point"), "zero_point is missing"),
    "a damaged state": (in_4_bits, changed(STATE, lambda old: old[:-9]), f"{LAYER}.weight of"),
    "no state": (in_4_bits, dropped(STATE), f"{LAYER}.weight of"),
    "few codes": (in_4_bits, changed("weight", lambda old: old[1:]), f"{LAYER}.weight of"),
    "tiles": (in_8_bits, changed("weight_format", lambda old: old + 2), f"{LAYER}.weight of"),
}


@pytest.mark.parametrize(("write", "edit", "words"), FAULTS.values(), ids=FAULTS)
def test_what_is_damaged_or_unknown_is_refused_by_its_name(tmp_path, write, edit, words):
    write_model(tmp_path, write, llama(hidden_size=256, intermediate_size=256), edit)
    with pytest.raises(lastuse.FormatError, match=words):
        lastuse.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "stray"), [("pre_quant_scale", "pre_quant_scale"), ("weight", "weight_scale_inv")]
)
def test_a_scale_that_is_left_over_in_a_renamed_layer_is_refused(tmp_path, key, stray):
    layer = "model.layers.0.block_sparse_moe.experts.0.w1"
    added = fp8(64, 64).tensors | {key: torch.ones(64, 64)}
    write_model(tmp_path, fp8, edit=lambda old, _: old.update({f"{layer}.{at}": added[at] for at in added}))
    with pytest.raises(lastuse.FormatError, match=f"no place for {layer}.{stray}"):
        lastuse.from_pretrained(tmp_path)


def test_a_bias_of_zeros_that_the_model_lacks_is_passed_over(tmp_path):
    write_model(tmp_path, gptq, edit=changed("bias", lambda old: torch.zeros(256)))
    assert lastuse.from_pretrained(tmp_path).get_submodule(LAYER).bias is None
