"""A planned training step gives eager's loss, gradients, buffers and generator."""

import copy

import peft
import pytest
import tiny_models
import torch
from checks import allocated_peak, assert_same, assert_same_gradients, check_training, operators, soil
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lastuse
from lastuse.passes.native.products import PRODUCT
from lastuse.report.summary import summary


def language_loss(model, ids, labels):
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def text(batch=5, length=96):
    soil()
    ids = torch.randint(tiny_models.WORDS, (batch, length))
    return ids, torch.where(torch.arange(length) < torch.randint(2, length + 1, (batch, 1)), ids, -100)


def squared(model, x):
    return model(x).square().mean()


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 512), *middle, nn.GELU(), nn.Linear(512, 4))


def rows():
    soil()
    return (torch.randn(1009, 16),)


def holds(step, model, args, budget):
    model.zero_grad()
    assert allocated_peak(lambda: step(*args)) <= step.plan.peak_bytes <= budget
    assert step.stats.misses == 0


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_language_model_with_tied_weights_and_ignored_labels(dropout):
    model, budget = tiny_models.gpt2(dropout), 2 << 20
    step = check_training(model, text, language_loss, budget=budget)
    holds(step, model, text(), budget)
    assert step.plan.eager_bytes > 5 * budget
    assert {"for", "lastuse.add_product", "lastuse.add_rows"} <= set(operators(step.plan))


def test_lora_trains_only_its_adapters_and_sees_them_switched_off():
    model = peft.get_peft_model(
        tiny_models.llama(), peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"])
    )
    step = check_training(model, text, language_loss, budget=1 << 20)
    holds(step, model, text(), 1 << 20)
    with model.disable_adapter(), pytest.raises(lastuse.Error, match="nothing to train"):
        step(*text())


@pytest.mark.parametrize("frozen_statistics", [False, True])
def test_batch_norm_is_updated_once_though_it_is_recomputed(frozen_statistics):
    def batch():
        return torch.randn(8, 3, 64, 64), torch.randint(10, (8,))

    model, budget = (
        tiny_models.resnet().train(not frozen_statistics),
        (1500 if frozen_statistics else 3000) << 10,
    )
    step = check_training(model, batch, tolerance=1e-4, budget=budget)
    holds(step, model, batch(), budget)
    assert "for" in operators(step.plan) if frozen_statistics else summary(step.plan)["recomputed"] > 0
    assert step.plan.eager_bytes > 1.3 * budget


def test_dropout_that_is_tiled_and_recomputed():
    step = check_training(mlp(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.2)), rows, squared, budget="3500KiB")
    assert "for" in operators(step.plan)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].cos()


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused, self.frozen = mlp(), nn.Linear(2, 2), nn.Linear(16, 16).requires_grad_(False)
        self.scale, self.table = nn.Parameter(torch.tensor(2.0)), nn.Embedding(7, 4, padding_idx=3)

    def forward(self, x):
        y = checkpoint(self.body, self.frozen(x), use_reentrant=False)
        y = y + self.table(torch.arange(len(x)) % 7) + y.detach().sin()
        return (Reversed.apply(y) * self.scale).mean(), {"largest": y.amax(0), "count": len(x)}


def test_frozen_and_unused_parameters_custom_functions_and_extras():
    check_training(Odd().double(), lambda: (rows()[0].double(),), budget="2MiB")


def test_autocast_keeps_its_dtypes():
    model = mlp(nn.LayerNorm(512))
    with torch.autocast("cpu", cache_enabled=False):
        step = check_training(model, rows, squared, tolerance=0.02, against_float64=True, budget="2MiB")
    products = [op for op in step.plan.function.body.walk() if op.name in ("aten.addmm.default", PRODUCT)]
    assert {op.result.type.dtype for op in products} == {"bfloat16"}


def test_bfloat16_gradients_are_summed_in_float32():
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh()).bfloat16()
    exact, x = copy.deepcopy(model).double(), torch.ones(60_000, 1, dtype=torch.bfloat16)
    lastuse.train_step(model, loss=lambda model, x: model(x).float().mean(), budget="32KiB")(x)
    exact(x.double()).mean().backward()
    assert_same(model[0].bias.grad.double(), exact[0].bias.grad, 0.02)


def test_batches_of_varying_size_share_a_plan():
    model = tiny_models.llama()
    reference, step = (
        copy.deepcopy(model),
        lastuse.train_step(model, text(), loss=language_loss, dynamic=True, budget="3MiB"),
    )
    plan = step.plan
    for shape in ((5, 96), (3, 17), (2, 95), (4, 2)):
        args = text(*shape)
        expected = language_loss(reference, *args)
        expected.backward()
        assert_same(step.accumulate(*args), expected.detach(), 1e-5)
        assert_same_gradients(model, reference, 1e-5)
        assert step.plan is plan


def test_a_pooled_input_is_not_kept_for_its_shape():
    def loss(model, x):
        return functional.avg_pool2d(x * model.bias, 8).flatten().sort().values.cumsum(0).sin().sum()

    step = check_training(
        nn.Linear(1, 1), lambda: (torch.randn(1, 1, 64, 64),), loss, tolerance=1e-3, budget="1GiB"
    )
    backward = next(
        op for op in step.plan.function.body.walk() if op.name == "aten.avg_pool2d_backward.default"
    )
    assert backward.args[1].name.endswith("_shape")


def test_compiling_changes_no_weight_gradient_or_optimizer_state():
    model = mlp(nn.BatchNorm1d(512), nn.Dropout())
    optimizer, before, x = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict()), rows()
    generator = torch.get_rng_state()
    step = lastuse.train_step(model, x, loss=squared, optimizer=optimizer)
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not optimizer.state
    assert all(item.grad is None for item in model.parameters())
    assert step.plan.breakdown["optimizer state"] >= 2 * step.plan.breakdown["weights"]


def hooked():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    return model


def logging_hook():
    model, seen = mlp(), []
    model[2].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (mlp, {"loss": None}, "scalar"),
        (mlp, {"loss": lambda model, x: 1.0}, "scalar"),
        (mlp, {"loss": lambda model, x: x.sum()}, "nothing to train"),
        (lambda: mlp().requires_grad_(False), {}, "nothing to train"),
        (lambda: torch.export.export(mlp(), rows()), {}, "ExportedProgram"),
        (lambda: torch.export.export(mlp(), rows()).module(), {}, "ExportedProgram"),
        (hooked, {"whole": True}, "hook"),
        (logging_hook, {"whole": True}, "list"),
        (mlp, {"optimizer": "adam"}, "optimizer"),
        (mlp, {"optimizer": torch.optim.LBFGS(mlp().parameters())}, "closure"),
        (mlp, {"clip_grad_norm": -1}, "positive"),
        (mlp, {"process_group": "world"}, "process_group"),
        (mlp, {"budget": 100}, "gradients alone"),
    ],
)
def test_bad_input_gets_a_clear_error(make, options, message):
    with pytest.raises(lastuse.Error, match=message):
        lastuse.train_step(make(), rows(), **{"loss": squared, **options})


def test_gradients_left_outside_the_optimizer_are_told_of():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(generator.parameters(), 0.1)
    step = lastuse.train_step(generator, loss=lambda model, z: critic(model(z)).mean(), optimizer=optimizer)
    with pytest.warns(RuntimeWarning, match="its optimizer does not hold"):
        step(torch.randn(16, 4))


def test_channels_last_through_global_pooling():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last)
    check_training(model, lambda: (torch.randn(4, 3, 8, 8),), squared)


@pytest.mark.parametrize("lay_out", [lambda x: x, lambda x: x.mT, lambda x: x[:, :3, :3]])
@pytest.mark.parametrize("determinant", [torch.linalg.det, lambda x: torch.linalg.slogdet(x)[1]])
def test_tiles_of_determinants_keep_the_layout_that_backward_assumes(determinant, lay_out):
    def loss(model, x):
        return determinant(lay_out(model(x).view(-1, 8, 8) / 8 + torch.eye(8))).square().sum()

    step = check_training(nn.Linear(4, 64), lambda: (torch.randn(4000, 4),), loss, 1e-4, budget="1MiB")
    assert step.plan.peak_bytes < step.plan.eager_bytes / 2


def test_the_loss_may_be_a_module_that_torch_has_compiled():
    class Squared(nn.Module):
        def forward(self, model, x):
            return model(x).square().mean()

    check_training(nn.Linear(4, 4), lambda: (torch.randn(8, 4),), torch.compile(Squared(), backend="eager"))
