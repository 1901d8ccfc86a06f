"""Every axis of every tiling rule is held against the real kernel: a loop along it gives the same results."""

import pytest
import torch
from rule_checks import captured, check_axis, execute, single_calls
from torch.nn import functional as F

from lastuse.ir.nodes import Block
from lastuse.ops import rules
from lastuse.ops.table import TorchOperators

aten = torch.ops.aten


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ints(high, *shape):
    return torch.randint(high, shape)


def labels(high, *shape):
    return torch.where(torch.rand(shape) < 0.3, -100, ints(high, *shape))


def reductions(x):
    kinds = (
        torch.sum,
        torch.nansum,
        torch.mean,
        torch.amax,
        torch.amin,
        torch.logsumexp,
        torch.var,
        torch.std,
    )
    kinds += (torch.prod, torch.argmax, torch.argmin, torch.max, torch.min, torch.median, torch.var_mean)
    found = [kind(x, 1, keepdim=keep) for kind in (*kinds, torch.std_mean) for keep in (False, True)]
    found += [x.sum(), x.mean((0, -1)), x.max(), x.min(), x.norm(dim=0), aten.norm(x, 2, [1])]
    return [
        *found,
        (x > 0).any(2),
        (x > 0).all(0),
        aten._is_all_true(x > -2),
        aten._is_any_true(x > 2),
        (x > 0).sum(1),
        x.count_nonzero(1),
    ]


def scans(x):
    kinds = (torch.softmax, torch.log_softmax, torch.cumsum, torch.cumprod, torch.cummax, torch.cummin)
    found = [
        kind(x, dim) for kind in (*kinds, torch.logcumsumexp, torch.sort, torch.argsort) for dim in (0, -1)
    ]
    found += [x.topk(2, 1), F.glu(x), x.flip(1), x.roll(1, 2), x.roll(1), x.diff(dim=1), torch.concat([x, x])]
    found += [
        torch.cat([x, x], 1),
        x.repeat_interleave(2, 1),
        x.repeat_interleave(2),
        x.slice_scatter(x[:2], 0, 0, 2),
    ]
    return [*found, torch.fft.irfft(torch.fft.rfft(x)), torch.view_as_real(torch.fft.ifft(torch.fft.fft(x)))]


def views(x):
    found = [
        x.reshape(35, 6),
        x.reshape(5, 42),
        x.reshape(5, 7, 2, 3),
        x.permute(2, 0, 1),
        x[:, 2],
        x[1:, ::2],
    ]
    found += [*x.split(4, 2), *x.split([2, 5], 1), *x.chunk(2), *x.unbind(1), x.narrow(1, 2, 3)]
    found += [
        x[:, :1].expand(3, 5, 4, 6),
        x[:1].repeat(3, 1, 2),
        torch.stack([x, x], 1),
        x.tril(1),
        x.triu(-1),
    ]
    found += [
        F.pad(x, (1, 2)),
        F.pad(x, (0, 0, 2, 1)),
        F.pad(x, (2, 1), "reflect"),
        F.pad(x, (1, 1), "circular"),
    ]
    found += [torch.zeros(5, 3), torch.ones(5, 3), torch.full((5, 3), 2.0), x.new_zeros(5), x.new_ones(5, 2)]
    return [*found, x.new_full((5,), 3)]


def pointwise(x, y):
    kinds = (F.gelu, F.silu, F.mish, F.relu6, F.elu, F.selu, F.celu, F.softplus, F.leaky_relu, F.hardtanh)
    kinds += (F.hardswish, F.hardsigmoid, F.logsigmoid, F.softshrink, F.hardshrink, torch.square, torch.clone)
    found = [
        kind(x) for kind in (*kinds, torch.zeros_like, torch.ones_like, torch.isfinite, torch.Tensor.float)
    ]
    found += [
        x + y,
        1 - y,
        torch.max(x, y),
        torch.where(y > 0, x, 0.5),
        x.masked_fill(y > 0, 2),
        x.detach() // 2,
    ]
    return [
        *found,
        (x > 0) & (y > 0),
        (x > 0) | (y > 0),
        F.prelu(x, y[:, 0]),
        F.cosine_similarity(x, x[0].sin(), -1),
    ]


def losses(x, y):
    kinds = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
    found = [kind(x, y, reduction=how) for kind in kinds for how in ("none", "mean", "sum")]
    return [*found, F.binary_cross_entropy(x.sigmoid(), y.sigmoid())]


def class_losses(x, target, weight):
    kinds = (F.cross_entropy, F.nll_loss)
    found = [kind(x, target, weight, reduction=how) for kind in kinds for how in ("none", "mean", "sum")]
    return [
        *found,
        F.cross_entropy(x, target, label_smoothing=0.1, reduction="sum"),
        F.cross_entropy(x, x.sigmoid()),
    ]


def products(x, y, w, b):
    found = [
        F.linear(x, w),
        F.linear(x, w, b),
        x @ w.t(),
        x @ y.mT,
        torch.bmm(x, y.mT),
        torch.mm(x[0], w.t()),
    ]
    found += [torch.addmm(b, x[0], w.t(), beta=2), torch.baddbmm(x[..., :1], x, y.mT), x[:1] @ y.mT, x @ w[0]]
    return [
        *found,
        torch.einsum("bij,bkj->bik", x, y),
        torch.einsum("...j,kj->...k", x, w),
        torch.cdist(x, y),
    ]


def attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    found = [attend(q, k, v, enable_gqa=True), attend(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)]
    found += [attend(q, q, q, mask), attend(q, q, q, mask[0, 0] > -1), attend(q, q, q, mask[:, :, :1])]
    return [*found, attend(q[0], q[0], q[0], is_causal=True), attend(q, k[:, :1], v[:, :1])]


def lookups(x, table, indices):
    found = [
        F.embedding(indices, table),
        F.one_hot(indices, 6),
        x.index_select(1, indices[0]),
        table[indices],
    ]
    found += [
        x[:, indices],
        x[indices[:, :1] % 5, indices],
        x[indices % 5, :, indices],
        x.gather(2, indices[..., None]),
    ]
    return [*found, x.scatter(2, indices[..., None], 1.0), x.scatter_add(2, indices[..., None], x[..., :1])]


def scatters(x, rows, index):
    spread = index[:, None].expand_as(rows)
    found = [x.index_add(0, index, rows, alpha=2), x.scatter_add(0, spread, rows), x.gather(0, spread)]
    found += [x.index_put((index,), rows, True), x.index_put((index[:, None], spread % 3), rows[0], True)]
    found += [x.index_copy(0, index[:5].argsort(), rows[:5]), x.index_fill(0, index[:2], 3), x[index]]
    found += [x.index_put((x > 0,), x.new_ones(())), x.index_put((x[:, 0] > 0,), x.new_ones(1))]
    for how in ("amax", "prod", "mean"):
        found += [x.scatter_reduce(0, spread, rows, how, include_self=own) for own in (False, True)]
        found += [x.index_reduce(0, index, rows, how, include_self=own) for own in (False, True)]
    return [*found, x.scatter(0, spread[:3], 1.0), x.scatter_add(0, spread[:7, :2], rows.detach())]


def distances(x, y):
    found = [torch.cdist(x, y, p) for p in (2, 1, 3)] + [torch.cdist(x[0], y), torch.cdist(x[:, :5], y)]
    return [*found, torch.cdist(x[0], y[0], compute_mode="donot_use_mm_for_euclid_dist")]


def norms(x, w):
    found = [
        F.layer_norm(x, x.shape[2:]),
        F.rms_norm(x, x.shape[3:]),
        F.group_norm(x, 2, w, w),
        F.instance_norm(x),
    ]
    return [
        *found,
        F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
        F.batch_norm(x, None, None, w, w, True),
    ]


def convolutions(x, w, b):
    found = [
        F.conv2d(x, w, b, stride, padding, dilation)
        for stride in (1, 2)
        for padding, dilation in ((0, 1), (2, 2))
    ]
    found += [
        F.conv2d(x, w[..., :2], padding="same"),
        F.conv2d(x, w[:, :2], groups=2),
        F.conv1d(x[..., 0], w[..., 0]),
    ]
    found += [F.conv_transpose2d(x, w, b, 2, padding, extra) for padding, extra in ((0, 0), (1, 1), (2, 0))]
    return [*found, F.conv3d(x[..., None], w[..., None]), F.conv_transpose1d(x[..., 0], w[..., 0], stride=3)]


def pooled_places(x):
    """Their backward kernels read the places of the maxima as if those were contiguous."""
    samples = torch.full((*x.shape[:2], 3), 0.5, dtype=x.dtype)
    return [
        F.adaptive_max_pool3d(x, 3),
        F.fractional_max_pool3d(x, 2, output_size=3, _random_samples=samples),
        F.fractional_max_pool2d(x[..., 0], 2, output_size=3, _random_samples=samples[..., :2]),
    ]


def determinants(x):
    return [torch.linalg.det(x), torch.linalg.slogdet(x)[1], torch.linalg.det(x[..., :3, :3])]


def planes(x):
    found = [pool(x, 3, 2, 1, ceil_mode=up) for pool in (F.max_pool2d, F.avg_pool2d) for up in (False, True)]
    found += [
        F.max_pool1d(x[0], 2),
        F.avg_pool1d(x[0], 2),
        F.max_pool3d(x[None], 2),
        F.avg_pool3d(x[None], 2),
    ]
    found += [F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3), F.adaptive_avg_pool1d(x[0], 3)]
    found += [
        F.interpolate(x, scale_factor=2, mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ]
    found += [
        F.interpolate(x, (50, 9), mode="bilinear"),
        F.interpolate(x, (100, 44)),
        F.interpolate(x[0], scale_factor=2),
    ]
    found += [
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        F.pad(x, (1, 1, 2, 2), "replicate"),
    ]
    return [
        *found,
        F.pixel_shuffle(x, 2),
        F.unfold(x, 2),
        F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    ]


def recurrent(x, h, w):
    weights = [w.repeat(3, 1), w.repeat(3, 1).sin()]
    return [
        torch.gru(x, h, weights, False, 1, 0.0, False, False, True),
        torch.rnn_tanh(x.transpose(0, 1), h, [w, w], False, 1, 0.0, False, False, False),
    ]


def matrices(a, b):
    la, positive = torch.linalg, a @ a.mT + torch.eye(4)
    found = [la.inv(a), la.det(a), la.slogdet(a), la.qr(a), la.svdvals(a), la.eigh(positive)[0], la.pinv(a)]
    found += [la.solve(a, b), la.solve(a[0], b), la.solve(a, b[..., 0]), la.lu(a), la.matrix_exp(a)]
    found += [la.solve_triangular(a, b.mT, upper=True, left=False), b.cholesky_solve(la.cholesky(positive))]
    return [
        *found,
        la.lu_solve(*la.lu_factor(a), b),
        la.cross(b, b[:1].sin()),
        la.vander(b),
        la.norm(a, dim=1),
    ]


def vectors(x, y):
    row, column = y[0], y[:, 0]
    found = [y @ row, column @ y, x @ row, row.dot(row.sin()), torch.mv(y, row), torch.addmv(column, y, row)]
    found += [torch.addr(y, column, row), torch.linalg.multi_dot([y, y.T, y]), torch.linalg.vecdot(x, y)]
    return [*found, F.bilinear(y, y.sin(), x[:, :4].cos()), torch.addbmm(y[:, :1], x, x.mT)]


def selections(x):
    found = [x.diagonal(1, 0, 2), x.diag_embed(), x.unfold(1, 2, 2), x.select_scatter(x[:, 0].sin(), 1, 2)]
    found += [x.diagonal_scatter(x[..., 0].T.sin(), 0, 0, 2)]
    found += [
        x.kthvalue(2, 1),
        x.mode(0),
        x.renorm(2, 1, 1),
        x.rot90(),
        x.take((x > 0).long()),
        F.logsigmoid(x),
    ]
    found += [torch.searchsorted(x.detach().sort()[0], x.detach()), torch.bucketize(x, torch.arange(3.0))]
    return [
        *found,
        torch.view_as_complex(x.unflatten(2, (2, 2))).abs(),
        F.multi_margin_loss(x[0], torch.arange(5) % 4, reduction="sum"),
        torch._weight_norm(x, x[:, :1, :1]),
    ]


def channels(x, w):
    found = [
        F.conv2d(x, w[:, :2], w[:, 0, 0, 0], groups=2),
        F.conv2d(x, w[:, :1], groups=4),
        F.conv2d(x, w, w[:, 1, 0, 0]),
    ]
    found += [F.conv_transpose2d(x, w[:4, :3], groups=2), F.conv_transpose2d(x, w[:4], stride=2)]
    found += [F.fold(F.unfold(x, 2), (6, 8), 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)]
    grid = F.affine_grid(x[:, 0, :2, :3], (2, 4, 5, 7), align_corners=False)
    return [
        *found,
        F.grid_sample(x, grid, align_corners=False),
        F.max_unpool2d(*F.max_pool2d_with_indices(x, 2), 2),
    ]


def signals(x):
    found = [F.pad(x, ends) for ends in ((-3, -9), (-2, 5))]
    found += [aten.reflection_pad1d(x, (4, 2)), aten.replication_pad1d(x, (1, 3))]
    for size, step in ((8, 2), (7, 3), (2, 4)):
        found += [
            frames := x.unfold(2, size, step),
            aten.unfold_backward(frames.sin(), x.shape, 2, size, step),
        ]
    for options in ({"stride": (1, 3)}, {"stride": (1, 2), "padding": (0, 3), "dilation": (1, 2)}):
        found.append(columns := F.unfold(x[:, :, None], (1, 5), **options))
        found.append(F.fold(columns.sin(), (1, x.size(2)), (1, 5), **options))
    return [*found, F.fold(F.unfold(x[..., None], (4, 1), stride=2).sin(), (x.size(2), 1), (4, 1), stride=2)]


def resampling(x):
    modes = {"nearest": [None], "nearest-exact": [None], "bilinear": [False, True], "bicubic": [False, True]}
    found = [
        F.interpolate(x, mode=mode, align_corners=corners, **target)
        for mode in modes
        for corners in modes[mode]
        for target in ({"size": (11, 4)}, {"scale_factor": (1.7, 3.0)})
    ]
    found += [F.interpolate(x[None], (3, 7, 5), mode="trilinear"), F.interpolate(x[0], 9, mode="linear")]
    return [*found, F.interpolate(x, (3, 9), mode="bilinear", antialias=True)]


def lstm(x, h, w):
    return torch.lstm(x, (h, h.sin()), [w, w.cos(), w[:, 0], w[:, 1]], True, 1, 0.0, True, False, False)


def spatial_class_losses(*args):
    return class_losses(*args)


CASES = {
    reductions: lambda: [r(5, 7, 6)],
    scans: lambda: [r(5, 7, 6)],
    views: lambda: [r(5, 7, 6)],
    pointwise: lambda: [r(5, 7, 6), r(7, 1)],
    losses: lambda: [r(5, 7), r(5, 7)],
    class_losses: lambda: [r(7, 5), labels(5, 7), r(5).abs()],
    spatial_class_losses: lambda: [r(7, 5, 3, 4), labels(5, 7, 3, 4), r(5).abs()],
    products: lambda: [r(5, 7, 6), r(5, 3, 6), r(9, 6), r(9)],
    attention: lambda: [r(3, 6, 7, 8), r(3, 3, 7, 8), r(3, 3, 7, 8), r(3, 1, 7, 7)],
    lookups: lambda: [r(5, 7, 6), r(6, 3), ints(6, 5, 7)],
    scatters: lambda: [r(5, 4), r(11, 4), ints(5, 11)],
    distances: lambda: [r(2, 28, 3), r(2, 7, 3)],
    norms: lambda: [r(5, 6, 3, 7), r(6)],
    convolutions: lambda: [r(3, 4, 49, 26), r(4, 4, 3, 3), r(4)],
    planes: lambda: [r(3, 4, 50, 22)],
    pooled_places: lambda: [r(3, 4, 6, 7, 5)],
    determinants: lambda: [r(5, 4, 4, 4)],
    recurrent: lambda: [r(5, 3, 4), r(1, 5, 4), r(4, 4)],
    matrices: lambda: [r(5, 4, 4), r(5, 4, 3)],
    vectors: lambda: [r(3, 5, 4), r(5, 4)],
    selections: lambda: [r(3, 5, 4)],
    channels: lambda: [r(2, 4, 6, 8), r(8, 4, 3, 3)],
    signals: lambda: [r(2, 3, 101)],
    resampling: lambda: [r(1, 2, 6, 5)],
    lstm: lambda: [r(3, 5, 4).float(), r(1, 5, 4).float(), r(16, 4).float()],
}
FIXED = {class_losses: [2], spatial_class_losses: [2], attention: [3]}  # these have no gradient
DIFFERENTIATED = [case for case in CASES if case not in (scans, recurrent)]


def as_others_meet_it(tensor):
    """float32 and channels-last take other kernels."""
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return (
        tensor.contiguous(memory_format=torch.channels_last)
        if tensor.dim() == 4 and tensor.size(1) != 1
        else tensor
    )


@pytest.mark.parametrize(
    ("function", "backward", "varied"),
    [
        *((case, False, False) for case in CASES),
        *((case, True, False) for case in DIFFERENTIATED),
        *(
            (case, backward, True)
            for case in (norms, convolutions, planes, attention)
            for backward in (False, True)
        ),
    ],
)
def test_tiles_give_what_the_whole_gives(function, backward, varied):
    torch.manual_seed(0)
    args = [as_others_meet_it(arg) if varied else arg for arg in CASES[function]()]
    axes = TorchOperators(False).axes
    calls = single_calls(*captured(function, args, backward, FIXED.get(function, ())), axes)
    loops = sum(check_axis(block, values, axis) for block, values in calls for axis in axes(block.ops[0]))
    assert loops > 5, "too few loops ran: give the case more calls, or leave it out of DIFFERENTIATED"


def test_a_batch_norm_that_is_made_again_tiles_along_every_dimension():
    args, operators = [r(5, 6, 3, 7), r(6)], TorchOperators(False)
    block, _ = captured(
        lambda x, w: torch.native_batch_norm(x, w, -w, None, None, True, 0.1, 1e-5), args, False
    )
    again = operators.repeatable(block.ops[-1])
    expected, *statistics = execute(block, args)
    alone, values = Block(again.operands, (again,), again.results), [*args, -args[1], *statistics]
    assert torch.equal(*execute(alone, values), expected)
    assert sum(check_axis(alone, values, axis) for axis in operators.axes(again)) == 8


def test_a_rule_that_names_an_argument_which_torch_has_renamed_is_not_used(monkeypatch):
    def outdated(call):
        yield call.axis(0, self=0, matrix=0)

    (op,) = captured(torch.bmm, [torch.ones(4, 4, 4)] * 2, backward=False)[0].ops
    assert rules.axes(op)
    monkeypatch.setitem(rules.RULES, "bmm", outdated)
    monkeypatch.setattr(rules, "rule_for", lambda name: outdated)
    assert not rules.axes(op)
