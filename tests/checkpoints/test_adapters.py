"""`from_pretrained` on the folder of a peft adapter."""

import hf_support
import peft
import pytest
import torch
import transformers
from memory_support import unread
from quantized_support import gptq, write_model
from safetensors.torch import load_file, save_file

import lastuse

INPUTS = hf_support.prompts(2, 9)


def write_adapter(base, folder, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **options)
    (model := peft.get_peft_model(base, config)).save_pretrained(folder)
    return model.eval()


def published(folder, cls=transformers.AutoModelForCausalLM):
    hf_support.llama().save_pretrained(folder)
    return cls.from_pretrained(folder)


@pytest.mark.parametrize("inside", ["adapter", ""])
@torch.no_grad()
def test_an_adapter_opens_over_its_base(tmp_path, inside):
    expected = write_adapter(published(tmp_path), tmp_path / inside)
    model = lastuse.from_pretrained(tmp_path / inside)
    assert type(model) is type(expected) and not any(item.requires_grad for item in model.parameters())
    torch.testing.assert_close(lastuse.compile(model)(**INPUTS).logits, expected(**INPUTS).logits)
    assert "base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight" in unread(model)


@torch.no_grad()
def test_the_task_chooses_the_class_and_brings_its_head(tmp_path):
    base = published(tmp_path, transformers.AutoModelForSequenceClassification)
    expected = write_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS")
    model = lastuse.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(model(**INPUTS).logits, expected(**INPUTS).logits)


def test_an_adapter_of_a_quantized_base_goes_on_training(tmp_path):
    write_model(tmp_path, gptq)
    expected = write_adapter(lastuse.from_pretrained(tmp_path, dtype="float32"), tmp_path / "adapter")
    model = lastuse.from_pretrained(tmp_path / "adapter", dtype="float32", is_trainable=True)
    for side in (model, expected):
        side(**INPUTS).logits.sum().backward()
    found, wanted = (
        [item.grad for item in side.parameters() if item.requires_grad] for side in (model, expected)
    )
    assert len(found) == 2
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("fault", ["a key is missing", "a shape is wrong", "it is cut short"])
def test_a_damaged_adapter_is_refused(tmp_path, fault):
    write_adapter(published(tmp_path), tmp_path / "adapter")
    tensors = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    key, item = tensors.popitem()
    save_file(tensors if fault == "a key is missing" else tensors | {key: item[1:].clone()}, path)
    if fault == "it is cut short":
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(lastuse.FormatError, match="damaged" if fault == "it is cut short" else "q_proj.lora"):
        lastuse.from_pretrained(tmp_path / "adapter")
