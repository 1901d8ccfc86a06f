"""What a size or a variable is follows from its type and fields, not from its name."""

import pickle

import pytest

from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.parser import parse_function
from lastuse.ir.sizes import depends_on_data, size_text, symbol, unbacked_symbol
from lastuse.ir.types import tensor
from lastuse.jit.as_json.programs import decode_function, encode_function


@pytest.mark.parametrize("size", ["u0", "2*u12 + n", "units", "u", "u0x"])
def test_the_text_form_spells_sizes_that_depend_on_data_with_u_and_a_number(size):
    (var,) = parse_function(f"def @main(%x: Tensor[({size},), float32]) {{ %x }}").body.params
    assert var.tensor.depends_on_data == (size in ("u0", "2*u12 + n"))


def test_a_size_depends_on_data_by_its_type():
    size = unbacked_symbol(0) + symbol("s0")
    assert size_text(size) == "s0 + u0"
    assert depends_on_data(size) and depends_on_data(pickle.loads(pickle.dumps(size)))
    assert not depends_on_data(symbol("u0"))


def test_a_stored_function_knows_its_recomputed_values():
    params = (Var("try_again", tensor("float32", (2,))), Var("y", tensor("float32", (2,)), recomputed=True))
    read = decode_function(encode_function(Function("main", Block(params, (), params))))
    assert [var.recomputed for var in read.body.params] == [False, True]
