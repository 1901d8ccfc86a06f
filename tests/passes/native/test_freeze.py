import pytest
import torch
from native_support import assert_like_eager, count, kernels_of, needs_native
from torch import nn
from torch.nn import functional as F

import lastuse


def with_statistics(model):
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, *module.parameters()):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 5, 2, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.body = nn.Sequential(
            *(nn.Conv2d(32, 10, 1, bias=False), nn.BatchNorm2d(10, affine=False), nn.ReLU()),
            *(nn.Conv2d(10, 32, 3, padding=1), nn.BatchNorm2d(32)),
        )
        self.depthwise = nn.Sequential(nn.Conv2d(32, 32, 3, groups=32), nn.BatchNorm2d(32))

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        return y.relu_()


class Classifier(Residual):
    def forward(self, x):
        return self.depthwise(super().forward(x)).view(len(x), -1).sum(1) / 1000


class Feedforward(nn.Module):
    def __init__(self, width=48, hidden=512):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        x = x.tanh()
        return x + self.down(F.gelu(self.up(x)))


@needs_native
def test_norms_activations_and_residuals_go_into_convolutions():
    images = torch.randn(2, 3, 37, 41)
    fast = assert_like_eager(with_statistics(Residual()), (images,), freeze=True, budget="1GiB")
    assert count(fast, "lastuse.convolve") == 3
    assert {name for name in kernels_of(fast) if "convolve" not in name} == {
        "aten.clone.default",
        "lastuse.max_pool",
    }
    assert fast(images).is_contiguous()


@needs_native
def test_a_channels_last_model_gives_channels_last_results():
    images = torch.randn(2, 3, 20, 20).contiguous(memory_format=torch.channels_last)
    fast = assert_like_eager(with_statistics(Residual()), (images,), freeze=True)
    assert fast(images).is_contiguous(memory_format=torch.channels_last)


@needs_native
@pytest.mark.parametrize("shape", [(6, 3, 64, 64), (1, 3, 301, 190)])
def test_frozen_convolutions_are_tiled(shape):
    model, args = with_statistics(Classifier()), (torch.randn(shape),)
    whole = assert_like_eager(model, args, freeze=True, budget="1GiB")
    assert not count(whole, "aten.batch_norm")
    assert_like_eager(model, args, freeze=True, budget=int(0.75 * whole.plan.peak_bytes))


@needs_native
@pytest.mark.parametrize("shape", [(4, 300, 48), (3, 48)])
def test_frozen_products_are_tiled(shape):
    model, args = Feedforward(hidden=512 if len(shape) == 3 else 1 << 15), (torch.randn(shape),)
    whole = assert_like_eager(model, args, freeze=True, budget="1GiB")
    assert kernels_of(whole) == ["aten.tanh.default", "lastuse.product", "lastuse.product_"]
    if len(shape) == 3:
        assert_like_eager(model, args, freeze=True, budget=whole.plan.peak_bytes // 4)


@needs_native
@pytest.mark.parametrize("shape", [(3, 16, 21, 30), (1, 16, 151, 90)])
def test_wide_convolutions_of_three_by_three_take_winograds_form(shape):
    layers = [nn.Conv2d(16, 40, 3, padding=1), nn.ReLU(), nn.Conv2d(40, 16, 3, padding=1)]
    model, args = nn.Sequential(*layers, nn.MaxPool2d(2)), (torch.randn(shape),)
    whole = assert_like_eager(model, args, freeze=True, budget="1GiB")
    depths = [op.args[1].tensor.shape[1] for op in whole.plan.function.body.ops if "convolve" in op.name]
    assert depths == [16 * 16, 16 * 40]
    assert_like_eager(model, args, freeze=True, budget=whole.plan.peak_bytes // 2)


class Listener(nn.Module):
    """As written, its residual stream has the layout of the convolutions: time innermost."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(5, 32, 3, 1, 1), nn.GELU(), nn.Conv1d(32, 32, 3, 2, 2, 2), nn.GELU()
        )
        self.place = nn.Parameter(torch.randn(200, 32))
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(3))

    def forward(self, x):
        x = self.front(x).permute(0, 2, 1) + self.place
        for block in self.blocks:
            x = x + block(x)
        return x


@needs_native
def test_sequences_are_copied_only_on_the_way_in_and_out():
    model, x = Listener(), torch.randn(2, 5, 400)
    fast = assert_like_eager(model, (x,), freeze=True, budget="1GiB")
    assert [count(fast, name) for name in ("lastuse.convolve", "lastuse.product_", "aten.clone")] == [2, 3, 2]
    assert fast(x).stride() == model(x).stride()
    assert_like_eager(model, (x,), freeze=True, budget="min")


@needs_native
def test_a_norm_between_layouts_leaves_its_input_as_it_was():
    layer = nn.Conv2d(8, 8, 1)

    def model(x, y):
        turned = (y * 2).permute(0, 2, 3, 1)
        normed = F.layer_norm(turned, (8,)).permute(0, 3, 1, 2)
        hidden = F.layer_norm(layer(x).permute(0, 2, 3, 1), (8,))
        return layer(normed) + x, (turned + hidden).relu(), turned

    args = torch.randn(2, 8, 5, 7), torch.randn(2, 8, 5, 7)
    fast = assert_like_eager(model, args, freeze=True)
    assert [item.stride() for item in fast(*args)] == [item.stride() for item in model(*args)]


@needs_native
def test_a_wide_product_is_tiled_by_panels():
    layer = nn.Linear(16, 1 << 16)
    fast = assert_like_eager(lambda x: layer(x).amax(1), (torch.randn(1, 16),), freeze=True, budget="100KiB")
    assert count(fast, "lastuse.product") == 1


@needs_native
def test_a_product_never_goes_over_its_own_input():
    layer = nn.Linear(600, 600)
    assert_like_eager(lambda x: layer(y := x.cos()) + y, (torch.randn(9, 600),), freeze=True)


@needs_native
def test_packed_weights_are_resident_and_shared_by_plans():
    model, x = Feedforward(64, 128), torch.randn(5, 64)
    fast = lastuse.compile(model, x, freeze=True, dynamic=False)
    packed = 4 * (2 * 64 * 128 + 64 + 128)
    assert fast.plan.resident_bytes == lastuse.compile(model, x).plan.resident_bytes + packed
    assert not fast.plan.unread

    def panels():
        executable = fast.forward.dispatcher.last.executable
        return {tensor.data_ptr() for tensor in executable.frozen.values([x, *model.parameters()])}

    first = panels()
    fast(torch.randn(9, 64))
    assert panels() == first


def test_changed_weights_are_folded_again():
    model, x = (
        with_statistics(nn.Sequential(nn.Conv1d(2, 9, 3), nn.BatchNorm1d(9), nn.Linear(5, 40))),
        torch.randn(3, 2, 7),
    )
    fast = assert_like_eager(model, (x,), freeze=True)
    with torch.no_grad():
        model[1].running_mean += 1
        torch.testing.assert_close(fast(x), model(x))
        model[2].weight = nn.Parameter(torch.randn(40, 5))
        torch.testing.assert_close(fast(x), model(x))
        model[2].weight.data.mul_(2)
        torch.testing.assert_close(fast(x), model(x))


def test_constants_are_folded_but_never_returned_or_written():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(6))
            self.calls = nn.Buffer(torch.zeros(6))

        def forward(self, x):
            self.calls += 1
            return x * self.scale.cos() + self.calls.sin(), self.scale.exp()

    model, x = Model(), torch.randn(6)
    fast = lastuse.compile(model, x, freeze=True, exact=True)
    assert not count(fast, "aten.cos")
    for call in (1.0, 2.0):
        result, power = fast(x)
        assert torch.equal(result, x * model.scale.cos() + torch.full((6,), call).sin())
        assert torch.equal(power, model.scale.exp())
        power.zero_()


def test_a_norm_in_training_mode_is_not_folded():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8))
    assert_like_eager(model, (torch.randn(4, 2, 9, 9),), 1e-4, freeze=True)
    assert model[1].num_batches_tracked == 4


def test_a_frozen_model_is_saved_and_loaded(tmp_path):
    model, images = with_statistics(Residual()), torch.randn(1, 3, 16, 16)
    fast = lastuse.compile(model, images, freeze=True)
    fast.save(tmp_path / "model.lu")
    assert torch.equal(lastuse.load(tmp_path / "model.lu")(images), fast(images))
