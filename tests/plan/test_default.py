"""The plan without a budget saves memory in training, and avoids tiles on which kernels are slow."""

import copy

import pytest
import torch
import transformers
from checks import allocated_peak, assert_same, assert_same_gradients, check, operators
from torch import nn
from torch.profiler import profile

import lastuse


def stack(depth, width=16):
    layers = (
        (nn.Conv2d(width, width, 3, padding=1, groups=width), nn.BatchNorm2d(width), nn.SiLU())
        for _ in range(depth)
    )
    return nn.Sequential(*(layer for group in layers for layer in group))


class Detector(nn.Module):
    """Its parts can be captured, and the choice between them cannot."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = stack(12), stack(12)

    def forward(self, x):
        features = self.backbone(x)
        return self.head(features if features.mean() > -1 else -features).square().mean()


def test_training_takes_well_under_half_of_eagers_memory():
    model, x = stack(16), torch.randn(8, 16, 48, 48)
    step = lastuse.train_step(model, x, loss=lambda model, x: model(x).square().mean())
    assert step.plan.peak_bytes <= 0.4 * allocated_peak(lambda: model(x).square().mean().backward())
    assert step.plan.slowdown <= 1.17


def test_half_is_reached_without_an_arena_where_saved_values_would_lie_beside_it():
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    model, ids = transformers.FNetForMaskedLM(transformers.FNetConfig(**sizes)), torch.randint(128, (8, 128))

    def loss():
        return model(ids, labels=ids).loss

    (fast := lastuse.compile(loss, train=True))().backward()
    assert fast.plan.slowdown <= 1.17
    assert allocated_peak(lambda: fast().backward()) <= 0.5 * allocated_peak(lambda: loss().backward())


def test_half_is_reached_where_the_first_plan_misses_it_by_scratch_that_was_not_foreseen():
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.DogeConfig(**sizes, num_attention_heads=4, use_cache=False)
    model, ids = transformers.DogeForCausalLM(config), torch.randint(512, (4, 128))

    def loss_and_sample():
        output = model(ids, labels=ids)
        return output.loss, output.logits[..., -2:].clone()

    (fast := lastuse.compile(loss_and_sample, train=True))()[0].backward()
    assert fast.plan.slowdown <= 1.17 and fast.plan.peak_bytes <= 0.5 * fast.plan.eager_bytes


@pytest.mark.runs_as_python
def test_a_model_in_parts_saves_in_training_too():
    reference, x = copy.deepcopy(model := Detector()), torch.randn(8, 16, 48, 48)
    fast = lastuse.compile(model, train=True)
    for function in (fast, reference):
        function(x).backward()
    assert fast.plan.eager_parts
    assert_same_gradients(model, reference, 1e-3)
    assert allocated_peak(lambda: fast(x).backward()) <= 0.5 * allocated_peak(lambda: reference(x).backward())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_batch_norm_is_made_again_from_its_statistics_with_the_same_bits(layout):
    reference = copy.deepcopy(model := stack(4))
    fast, x = lastuse.compile(model, train=True, exact=True, budget="min"), torch.randn(4, 16, 24, 24)
    for function in (fast, holding := lastuse.compile(reference, train=True, exact=True, budget="1GiB")):
        function(x.contiguous(memory_format=layout)).square().mean().backward()
    assert "lastuse.normalize" in set(operators(fast.plan)) - set(operators(holding.plan))
    assert_same_gradients(model, reference, 0)
    assert_same(list(model.buffers()), list(reference.buffers()))


def test_a_tile_of_one_image_keeps_its_channels_last():
    convolve, tokens = nn.Conv2d(64, 64, 3, padding=1, groups=64), torch.randn(4, 1024, 64)

    def mix(tokens):
        return convolve(nn.functional.layer_norm(tokens, (1024, 64)).mT.unflatten(2, (32, 32))).amax((2, 3))

    fast = check(mix, lambda: [tokens], 1e-5, calls=1, budget=3 * tokens[0].nbytes)
    (call,) = (op for op in fast.plan.function.body.walk() if "conv" in op.name)
    assert call.args[0].tensor.shape == (1, 64, 32, 32)
    with profile() as profiler:
        fast(tokens)
    assert "aten::clone" not in {event.name for event in profiler.events() if event.cpu_parent}


def test_volumes_are_not_cut_to_where_torch_unfolds_them():
    layers = (nn.Conv3d(32, 32, 3, padding=1) if at % 2 else nn.ReLU() for at in range(6))
    model, x = nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1)).eval(), torch.randn(2, 32, 8, 32, 32)
    plan = lastuse.compile(model, x).plan
    convolutions = [op for op in plan.function.body.walk() if "conv" in op.name]
    assert convolutions and all(op.args[0].tensor.shape[0] == 2 for op in convolutions)
    with torch.no_grad():
        assert plan.peak_bytes <= 1.02 * allocated_peak(lambda: model(x))
