import platform
import random
from functools import partial

import pytest
import torch
from native_support import needs_native
from torch.nn import functional as F

from lastuse.devices.cpu.kernels import VECTOR_FLAGS, kernel_library, kernel_source
from lastuse.ops import native

pytestmark = needs_native


def scattered(chooser, *shape, dtype=None):
    order = list(range(len(shape)))
    if chooser.random() < 0.7:
        chooser.shuffle(order)
    step = chooser.choice([1, 1, 2])
    return torch.empty_permuted((*shape[:-1], shape[-1] * step), order, dtype=dtype).normal_()[..., ::step]


def assert_near(found, expected):
    """Half precision is rounded once, at the end."""
    rounding = max(torch.finfo(found.dtype).eps, 1e-4)
    torch.testing.assert_close(found.float(), expected.float(), rtol=rounding, atol=3e-4, equal_nan=True)


def panels(kernels, weight, bias):
    is_paired = kernels.has_pairs and weight.dtype is torch.bfloat16 and weight.size(1) % 2 == 0
    return native.panels(weight, bias, kernels.panel_width, is_paired)


every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.mark.parametrize("seed", range(40))
@every_dtype
def test_products_of_odd_sizes_and_strides(kernels, seed, dtype):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    rows = chooser.choice([(), (1,), (7,), (3, 5), (2, 1, 53), (301,)])
    depth, columns = chooser.choice([1, 5, 64, 389, 802, 1100]), chooser.choice([1, 15, 16, 33, 130])
    data, weight = (scattered(chooser, *shape, depth, dtype=dtype) for shape in (rows, (columns,)))
    bias, addend = (
        chooser.choice([None, scattered(chooser, *shape, columns, dtype=dtype)]) for shape in ((), rows)
    )
    expected = F.linear(data.double(), weight.double()) + sum(
        item.double() for item in (bias, addend) if item is not None
    )
    assert_near(native.product(data, weight, bias, addend, ""), expected)
    packed = panels(kernels, weight, bias)
    assert_near(native.product(data, *packed, addend, "relu"), expected.relu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 2, 5, 6, 7, 31])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tile_of_a_weight_is_read_as_it_lies(kernels, dtype, rows, transposed):
    for columns, depth in ((1, 1), (7, 33), (70, 531), (4200, 5)):
        whole = torch.full((depth + 3, columns + 3), torch.nan, dtype=dtype).T
        weight = (whole if transposed else whole.contiguous())[2:-1, 1:-2].normal_()
        data, bias, addend = torch.randn(rows, depth), torch.randn(columns), torch.randn(rows, columns)
        expected = (F.linear(data.double(), weight.double(), bias.double()) + addend).relu()
        made = kernels.operators.product_(addend, data, weight, bias, addend, "relu")
        assert made.data_ptr() == addend.data_ptr()
        assert_near(made, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 7])
def test_every_half_precision_number_is_widened_exactly(kernels, dtype, rows):
    weight = torch.arange(1 << 16).short().view(dtype)[:, None]
    found = native.product(torch.ones(rows, 1), weight, None, None, "")
    torch.testing.assert_close(found, weight.T.float().expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
@every_dtype
def test_convolutions_of_odd_sizes_and_strides(kernels, seed, dtype):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    kernel, stride, padding, dilation = (
        [chooser.randint(*ends) for _ in "hw"] for ends in ((1, 4), (1, 3), (0, 4), (1, 2))
    )
    channels, columns = chooser.choice([1, 3, 8, 70]), chooser.choice([2, 16, 37])
    images = scattered(
        chooser, chooser.randint(1, 3), channels, chooser.randint(7, 20), chooser.randint(7, 20), dtype=dtype
    )
    images = images.contiguous(memory_format=torch.channels_last) if seed % 2 else images
    weight, bias = torch.randn(columns, channels, *kernel, dtype=dtype), torch.randn(columns, dtype=dtype)
    expected = F.conv2d(images.double(), weight.double(), bias.double(), stride, padding, dilation)
    addend = scattered(chooser, *expected.shape, dtype=dtype)
    found = native.convolve(
        images,
        *panels(kernels, weight, bias),
        addend,
        "",
        kernel,
        stride,
        padding,
        dilation,
    )
    assert_near(found, expected + addend)


@pytest.mark.parametrize("seed", range(30))
@every_dtype
def test_convolutions_with_groups(kernels, seed, dtype):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    kernel, stride, padding, dilation = (
        [chooser.randint(*ends) for _ in "hw"] for ends in ((1, 4), (1, 3), (0, 4), (1, 2))
    )
    inputs, outputs, groups = chooser.choice(
        [(1, 1, 3), (1, 1, 70), (2, 2, 9), (4, 4, 19), (3, 7, 3), (5, 70, 2)]
    )
    images = scattered(chooser, 2, inputs * groups, 7, chooser.choice([7, 20, 300]), dtype=dtype)
    images = images.contiguous(memory_format=torch.channels_last) if seed % 2 else images
    images[0, 0, 3, 3] = torch.nan  # which must stay in its group
    weight, bias = torch.randn(outputs * groups, inputs, *kernel, dtype=dtype), torch.randn(outputs * groups)
    expected = F.conv2d(images.double(), weight.double(), bias.double(), stride, padding, dilation, groups)
    addend, activation = (
        scattered(chooser, *expected.shape, dtype=dtype),
        chooser.choice(["relu", "hardswish"]),
    )
    packed = native.panels(weight, bias, kernels.panel_width, groups=1 if inputs == outputs else groups)
    found = native.convolve(images, *packed, addend, activation, kernel, stride, padding, dilation)
    assert_near(found, getattr(F, activation)(expected + addend))


@pytest.mark.parametrize("seed", range(20))
def test_winograds_form_of_odd_sizes_and_strides(kernels, seed):
    chooser = random.Random(seed)
    channels, columns = chooser.choice([1, 16, 37]), chooser.choice([2, 16, 70])
    images = scattered(
        chooser, chooser.randint(1, 3), channels, chooser.randint(3, 16), chooser.randint(3, 16)
    )
    images = images.contiguous(memory_format=torch.channels_last) if seed % 2 else images
    weight, bias = torch.randn(columns, channels, 3, 3), torch.randn(columns)
    padding = chooser.randint(0, 3), chooser.randint(0, 3)
    images[0, 0, 1, 2] = torch.nan  # which must reach only the results whose window it is in
    expected = F.conv2d(images.double(), weight.double(), bias.double(), padding=padding)
    addend = scattered(chooser, *expected.shape)
    packed = native.panels(native.winograd(weight), bias, kernels.panel_width)
    found = native.convolve(images, *packed, addend, "relu", (3, 3), (1, 1), padding, (1, 1))
    assert_near(found, (expected + addend).relu())


@pytest.mark.parametrize("seed", range(8))
@every_dtype
def test_max_pooling(kernels, seed, dtype):
    chooser = random.Random(seed)
    window = [[chooser.randint(*ends) for _ in "hw"] for ends in ((2, 4), (1, 3), (0, 1), (1, 2))]
    images = scattered(chooser, 2, chooser.choice([1, 16, 37]), 9, 11, dtype=dtype)
    images[0, 0, 3:5, 3], images[1, 0] = torch.nan, -torch.inf
    expected = F.max_pool2d(images, *window)
    torch.testing.assert_close(native.max_pool(images, *window), expected, rtol=0, atol=0, equal_nan=True)


def test_empty_products(kernels):
    assert native.product(torch.ones(0, 3), torch.ones(2, 3), None, None, "").shape == (0, 2)
    assert native.product(torch.ones(2, 3), torch.ones(0, 3), None, None, "").shape == (2, 0)
    for rows in (2, 20):
        found = native.product(torch.ones(rows, 0), torch.ones(3, 0), torch.ones(3), None, "")
        assert torch.equal(found, torch.ones(rows, 3))


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "relu"])
def test_functions_are_right_to_a_few_bits_over_all_floats(kernels, name):
    spread = torch.arange(-(1 << 31), 1 << 31, 40_009).int().view(torch.float32)
    x = torch.cat([spread, torch.linspace(-105, 90, 9001), torch.tensor([0, -0.0, torch.inf, -torch.inf])])
    found = native.fused([x], x.shape, (0,), f"load 0 0; {name} 0")
    tiniest = 3e-39 if name == "sigmoid" else 2e-45
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=4e-7, atol=tiniest, equal_nan=True)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu(kernels, name):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([3e38, -3e38, torch.nan])])
    expected = F.gelu(x.double(), approximate="tanh" if name == "gelu_tanh" else "none").float()
    found = native.fused([x], x.shape, (0,), f"load 0 0; {name} 0")
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("width", [1, 7, 37, 8000])
def test_reductions(kernels, width):
    x = torch.randn(4, width) + 1000
    x[1, -1], x[2, 0] = torch.nan, -torch.inf
    for name, reference in (("sum", torch.sum), ("mean", torch.mean), ("amax", torch.amax)):
        found = native.fused([x], (4, 1), (0, 1), f"load 0 0 1; {name} 0")
        assert_exact = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
        assert_exact(found, reference(x.double(), 1, keepdim=True).float())


def test_schemas_declare_what_is_written_and_returned():
    operators, x, weight = kernel_library().operators, torch.randn(3, 4), torch.randn(4, 4)
    calls = {"fused": ([x], (3, 4), (0, 1), "load 0 0 1; neg 0"), "product": (x, weight, None, None, "")}
    for name, arguments in calls.items():
        torch.library.opcheck(getattr(operators, name), arguments, test_utils="test_schema")
        over = (torch.zeros(3, 4), *arguments)
        torch.library.opcheck(getattr(operators, f"{name}_"), over, test_utils="test_schema")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_the_form_for_avx512_compiles():
    assert kernel_source([*VECTOR_FLAGS["AVX512_BF16"], "-O0"]).load().lastuse_implement


def test_results_do_not_depend_on_the_number_of_threads():
    data, weight, before = torch.randn(200, 500), torch.randn(300, 500), torch.get_num_threads()
    image, window = torch.randn(1, 32, 9, 9), ((3, 3), (1, 1), (0, 0), (1, 1))
    packed = native.panels(native.winograd(torch.randn(200, 32, 3, 3)), None, kernel_library().panel_width)
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            made = native.product(data, weight, None, None, "gelu")
            made[:2] += native.product(data[:2], weight.T.contiguous().T, None, None, "")
            made[:, :49] += native.convolve(image, *packed, None, "", *window).view(200, 49)
            results.append(native.fused([made], (200, 300), (0, 1), "load 0 0 1; sum 0; div 0 1"))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "formula",
    [
        *("", "load 0 0 1", "load 1 0 1; neg 0", "load 0 0; neg 0", "load 0 0 2; neg 0", "load 0 1 0; neg 0"),
        *(
            "load 0 0 0; neg 0",
            "load 0 0 1; neg 1",
            "load 0 0 1; add 0",
            "load 0 0 1; cat 0 0",
            "load 0 0 1; cos 0",
        ),
        *("number one; neg 0", "load 0 0 1; number 1; dot 0 1", "load _ 0 1; neg 0", "load 0 0 1; neg _"),
    ],
)
def test_a_formula_that_does_not_fit_is_refused(formula):
    with pytest.raises(RuntimeError, match="lastuse"):
        native.fused([torch.ones(3, 4)], (3, 4), (0, 1), formula)


def test_operands_that_do_not_fit_are_refused():
    data, weight = torch.ones(3, 4), torch.ones(5, 4)
    for arguments in (
        (data.double(), weight, None, None),
        (data, weight.t(), None, None),
        (data, weight.double(), None, None),
        (data, weight, torch.ones(6), None),
        (data, weight, None, torch.ones(3, 4)),
        (data, torch.ones(1, 4, 16), torch.ones(17), None),
    ):
        with pytest.raises(RuntimeError, match="lastuse"):
            native.product(*arguments, "")
