"""The kernels on encoded weights, at each width of vector, against the `gguf` package."""

import gguf
import pytest
import torch
from gguf_support import TYPES, random_blocks, tame_blocks
from native_support import FORMS, kernels_in, needs_native
from torch.testing import assert_close

from lastuse.memory.encodings import NATIVE

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")]
every_form = pytest.mark.parametrize("form", ["native", *FORMS])
every_encoding = pytest.mark.parametrize("name", sorted(NATIVE))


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
@every_encoding
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (7, torch.float32), (16, torch.bfloat16)])
def test_a_product_fills_its_columns_from_the_rows_in_their_order(form, name, rows, dtype):
    blocks, input = tame_blocks(name, 70, 512), torch.randn(rows, 512, dtype=dtype)
    expected, raw = (input.double() @ decoded(blocks, name).double().T).to(dtype), torch.from_numpy(blocks)
    for order in (None, torch.randperm(70)):
        made = torch.zeros(rows, 80, dtype=dtype)
        kernels_in(form).operators.encoded_product_(made, input, raw.view(torch.uint8), name, 3, order)
        assert_close(made[:, 3:73], expected if order is None else expected[:, order])
        assert not made[:, :3].any() and not made[:, 73:].any()


def test_operands_that_do_not_fit_are_refused():
    operators, blocks = kernels_in("native").operators, torch.zeros(4, 34, dtype=torch.uint8)
    for call in (
        lambda: operators.decode_(torch.empty(5, 32), blocks, "Q8_0"),
        lambda: operators.decode_(torch.empty(4, 32), blocks, "Q9"),
        lambda: operators.encoded_product_(torch.empty(1, 4), torch.ones(1, 32), blocks, "Q8_0", 1, None),
        lambda: operators.encoded_product_(
            torch.empty(1, 4), torch.ones(1, 32), blocks, "Q8_0", 0, torch.tensor([4])
        ),
    ):
        with pytest.raises(RuntimeError, match="lastuse"):
            call()
