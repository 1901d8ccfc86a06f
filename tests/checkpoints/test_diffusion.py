"""`from_pretrained` on diffusers' models and pipelines, against diffusers' own."""

import json

import pytest
import torch
import transformers
from memory_support import unread
from quantized_support import in_4_bits, save
from safetensors.torch import load_file
from torch.testing import assert_close

import lastuse

diffusers = pytest.importorskip("diffusers")


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=32,
    )


def video_transformer():
    """It keeps some modules in float32, and has buffers that are not saved."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "ffn_dim": 32}
    return diffusers.WanTransformer3DModel(num_layers=1, rope_max_seq_len=8, **sizes)


def assert_same_model(model, expected):
    assert type(model) is type(expected) and not model.training
    assert_close(dict(model.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0)
    assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    assert unread(model) == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "saving"), [(unet, {"max_shard_size": "100KB", "variant": "fp16"}), (video_transformer, {})]
)
def test_a_model_is_the_one_that_diffusers_loads(tmp_path, make, saving, dtype):
    (original := make()).save_pretrained(tmp_path / "part", **saving)
    options = {"subfolder": "part", "variant": saving.get("variant"), "dtype": dtype}
    model = lastuse.from_pretrained(tmp_path, **options)
    assert_same_model(model, type(original).from_pretrained(tmp_path, **options))


def test_a_pipeline_draws_what_diffusers_does(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,)),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=16, **sizes)),
        None,
        unet(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path)
    pipeline = lastuse.from_pretrained(tmp_path, tokenizer=None)
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path, tokenizer=None)
    for part in ("vae", "text_encoder", "unet"):
        assert_same_model(getattr(pipeline, part), getattr(expected, part))
    lastuse.apply(pipeline.unet)
    call = {"prompt_embeds": torch.randn(1, 4, 32), "guidance_scale": 1, "num_inference_steps": 2}
    images = [
        side(**call, generator=torch.Generator().manual_seed(0), output_type="pt").images
        for side in (pipeline, expected)
    ]
    assert_close(*images, rtol=1e-4, atol=1e-4)
    assert (
        lastuse.from_pretrained(tmp_path, tokenizer=None, vae=expected.vae, dtype="float16").vae
        is expected.vae
    )


def test_a_quantized_model_stays_encoded_and_a_missing_weight_is_refused(tmp_path):
    unet().save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "diffusion_pytorch_model.safetensors")
    layer = "time_embedding.linear_2"
    written = in_4_bits(*tensors.pop(f"{layer}.weight").shape)
    save(path, tensors)
    with pytest.raises(lastuse.FormatError, match=f"lacks {layer}.weight"):
        lastuse.from_pretrained(tmp_path)
    save(path, tensors | {f"{layer}.{key}": item for key, item in written.tensors.items()})
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": written.settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(lastuse.from_pretrained(tmp_path).get_submodule(layer).weight, written.weight)
