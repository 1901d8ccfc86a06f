import copy
import json
import sys

import hf_support
import peft
import pytest
import torch
import transformers
from checks import operators
from memory_support import on_linux, tight, unread
from safetensors.torch import load_file, save_file

import lastuse

GREEDY = {"max_new_tokens": 3, "do_sample": False}


def mixtral():
    config = hf_support.llama().config.to_dict() | {"num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**config | {"model_type": "mixtral"}))


def saved(model, folder, **options):
    """The model as transformers itself loads it again."""
    model.bfloat16().save_pretrained(folder, **options)
    return type(model).from_pretrained(folder, dtype=torch.float32)


@on_linux
@pytest.mark.parametrize("make", [hf_support.gpt2, hf_support.t5, mixtral])
def test_shards_with_tied_renamed_and_fused_keys_generate_eagers_tokens(tmp_path, make):
    eager, inputs = saved(make(), tmp_path, max_shard_size="20KB"), hf_support.prompts(2, 7)
    model = lastuse.from_pretrained(tmp_path, dtype=torch.float32)
    assert type(model) is type(eager) and unread(model) == dict(eager.named_parameters()).keys()
    assert model.generation_config.to_dict() == eager.generation_config.to_dict()
    fast = lastuse.apply(model, memory=tight(), whole=True)
    assert torch.equal(model.generate(**inputs, **GREEDY), eager.generate(**inputs, **GREEDY))
    assert ("lastuse.grouped_product" in operators(fast.plan)) == (make is mixtral)
    assert unread(model) == {name for name, item in eager.named_parameters() if item.dim() > 1}


def test_map_weights_converts_as_transformers_does(tmp_path):
    eager, inputs = saved(mixtral(), tmp_path), hf_support.prompts(2, 7)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(eager.config, dtype=torch.float32)
    lastuse.map_weights(model.eval(), tmp_path)
    assert torch.equal(model(**inputs).logits, eager(**inputs).logits)


def test_the_model_stays_a_model(tmp_path):
    eager, inputs = saved(hf_support.llama(), tmp_path / "first"), hf_support.prompts(2, 7)
    model = lastuse.from_pretrained(tmp_path / "first", transformers.AutoModelForCausalLM)
    assert model.dtype == torch.bfloat16 and len(unread(model.float())) == len(list(model.parameters()))
    merged = []
    for side in (eager, model):
        torch.manual_seed(0)
        merged.append(peft.get_peft_model(side, peft.LoraConfig(init_lora_weights=False)).merge_and_unload())
    merged[1].save_pretrained(tmp_path / "second")
    again = type(eager).from_pretrained(tmp_path / "second")
    assert torch.equal(again(**inputs).logits, merged[0](**inputs).logits)


def test_only_another_classes_head_may_be_missing(tmp_path):
    saved(hf_support.llama(), tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    assert lastuse.from_pretrained(tmp_path, classifier, num_labels=5).score.weight.shape == (5, 32)
    state = {key: item.clone() for key, item in load_file(tmp_path / "model.safetensors").items()}
    for key, cls in [("lm_head.weight", None), ("model.norm.weight", classifier)]:
        save_file({name: item for name, item in state.items() if name != key}, tmp_path / "model.safetensors")
        with pytest.raises(lastuse.FormatError, match=f"lacks {key}"):
            lastuse.from_pretrained(tmp_path, cls)


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_configuration_may_name_its_own_class_and_file(tmp_path, monkeypatch):
    eager, inputs = saved(hf_support.llama(), tmp_path), hf_support.prompts(2, 7)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN_CODE)
    (tmp_path / "model.safetensors").rename(tmp_path / "own.safetensors")
    config = eager.config.to_dict() | {"model_type": "own", "architectures": ["OwnModel"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "own.safetensors"}))
    model = lastuse.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and torch.equal(model(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_model_can_be_saved_over_its_own_checkpoint(tmp_path, shard_size):
    expected = copy.deepcopy(saved(hf_support.llama(), tmp_path, max_shard_size=shard_size))
    model = lastuse.from_pretrained(tmp_path, dtype=torch.float32)
    for side in (model, expected):
        side.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    for side in (model, lastuse.from_pretrained(tmp_path)):
        torch.testing.assert_close(side.state_dict(), expected.state_dict())


def test_bad_input(tmp_path):
    saved(hf_support.llama(), tmp_path, max_shard_size="20KB")
    with pytest.raises(lastuse.FormatError, match=r"has the shape \[61, 32\].*\[70, 32\]"):
        lastuse.from_pretrained(tmp_path, vocab_size=70)
    with pytest.raises(lastuse.UsageError, match="device_map"):
        lastuse.from_pretrained(tmp_path, device_map="auto")
    next(tmp_path.glob("model-00001*")).unlink()
    with pytest.raises(lastuse.FormatError, match=r"model-00001.* is missing"):
        lastuse.from_pretrained(tmp_path)
