"""The kernels on encoded weights, at each width of vector, against the `gguf` package."""

import gguf
import pytest
import torch
from gguf_support import TYPES, random_blocks, tame_blocks
from native_support import FORMS, kernels_in, needs_native
from torch.testing import assert_close

from lastuse.memory.encodings import NATIVE
from lastuse.memory.scaled import scaled_encoding

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")]
every_form = pytest.mark.parametrize("form", ["native", *FORMS])
every_encoding = pytest.mark.parametrize("name", sorted(NATIVE & TYPES.__members__.keys()))


def decoded(blocks, name):
    return torch.from_numpy(gguf.dequantize(blocks, TYPES[name]))


@every_form
@every_encoding
def test_random_blocks_are_decoded_bit_for_bit(form, name):
    blocks = random_blocks(name, 150, 512)
    for dtype, bits in (
        (torch.float32, torch.int32),
        (torch.bfloat16, torch.int16),
        (torch.float16, torch.int16),
    ):
        made, expected = torch.empty(150, 512, dtype=dtype), decoded(blocks, name).to(dtype)
        kernels_in(form).operators.decode_(made, torch.from_numpy(blocks), name)
        assert torch.equal(made.isnan(), is_nan := expected.isnan())
        assert torch.equal(made.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@every_form
@pytest.mark.parametrize("name", sorted(name for name in NATIVE if "/" in name))
def test_random_blocks_are_decoded_as_their_twin_in_torch_does(form, name):
    kind, elements = name.split("/")
    encoding = scaled_encoding(kind, int(elements))
    blocks = torch.randint(256, (2000, encoding.block_bytes), dtype=torch.uint8)
    made = torch.empty_like(expected := encoding.decode(blocks))
    kernels_in(form).operators.decode_(made, blocks, name)
    assert torch.equal(made.isnan(), is_nan := expected.isnan())
    assert torch.equal(made.view(torch.int32)[~is_nan], expected.view(torch.int32)[~is_nan])


@every_form
@every_encoding
@pytest.mark.parametrize("rows", [1, 7, 16, 23])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_fills_its_columns_from_the_rows_in_their_order(form, name, rows, dtype, tmp_path):
    operators, blocks = kernels_in(form).operators, tame_blocks(name, 70, 1280)
    input, bias = torch.randn(rows, 1280, dtype=dtype), torch.randn(80, dtype=dtype)
    exact = input.double() @ decoded(blocks, name).double().T
    tolerance = max(torch.finfo(dtype).eps, 1e-5) * float(exact.abs().max())
    raw = torch.from_numpy(blocks).view(torch.uint8)
    (path := tmp_path / "blocks").write_bytes(bytes(5) + blocks.tobytes())
    for order in ([0], torch.randperm(14).tolist()):
        expected = exact.unflatten(1, (-1, len(order)))[..., order].flatten(1) + bias[3:73]
        with path.open("rb") as file:
            for source in [(raw, -1, 0), (None, file.fileno(), 5)][: 1 + (rows <= 16)]:
                made, part = torch.zeros(rows, 80, dtype=dtype), [0, 0, 3, 70, len(order), *order]
                assert operators.stored_product_(made, input, bias, part, name, *source)
                assert_close(made[:, 3:73].double(), expected, rtol=0, atol=tolerance)
                assert not made[:, :3].any() and not made[:, 73:].any()


def test_a_product_by_pins_gives_nothing_once_one_has_gone():
    operators, blocks = kernels_in("native").operators, tame_blocks("Q8_0", 6, 64)
    input, parts = torch.randn(3, 64), [-1, 0, 0, 6, 1, 0, -2, 68, 6, 2, 1, 0]
    for record in (-1, -2):
        assert operators.pinned_product(input, None, parts) is None
        operators.set_pin(torch.from_numpy(blocks), record, "Q8_0")
    weight = decoded(blocks, "Q8_0")
    assert_close(operators.pinned_product(input, None, parts), input @ torch.cat([weight, weight[1:3]]).T)
    for record in (-1, -2):
        operators.set_pin(torch.empty(0), record, "")
        assert operators.pinned_product(input, None, parts) is None


@pytest.mark.parametrize(
    "part",
    [[0, 0, 1, 4, 1, 0], [0, 0, 0, 4, 1, 1], [0, 0, 0, 3, 2, 0, 1], [0, 0, 0, 4, 2, 0], [0, 0, -1, 4, 1, 0]],
)
def test_a_part_that_does_not_fit_is_refused(part):
    given = torch.empty(1, 4), torch.ones(1, 32), None, part, "Q8_0", torch.zeros(4, 34, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="lastuse"):
        kernels_in("native").operators.stored_product_(*given, -1, 0)


def test_blocks_that_do_not_fit_are_refused():
    operators, blocks = kernels_in("native").operators, torch.zeros(4, 34, dtype=torch.uint8)
    product = torch.empty(1, 4), torch.ones(1, 32), None, [0, 0, 0, 4, 1, 0], "Q8_0", blocks, -1
    for call in (
        lambda: operators.decode_(torch.empty(5, 32), blocks, "Q8_0"),
        lambda: operators.decode_(torch.empty(4, 32), blocks, "Q9"),
        lambda: operators.stored_product_(*product, 1),
    ):
        with pytest.raises(RuntimeError, match="lastuse"):
            call()
