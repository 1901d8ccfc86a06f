from contextlib import ExitStack
from itertools import permutations

import pytest

from lastuse.support.patching import patched, shadowed_builtin


class Base:
    value = "inherited"


@pytest.mark.parametrize("own", [{}, {"value": "own"}])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_latest_open_patch_holds_in_whatever_order_they_end(own, order):
    cls = type("Derived", (Base,), dict(own))
    before, blocks = cls.value, {number: ExitStack() for number in range(3)}
    for number, block in blocks.items():
        block.enter_context(patched(cls, "value", number))
    for number in order:
        assert cls.value == max(blocks)
        blocks.pop(number).close()
    assert cls.value == before
    assert ("value" in vars(cls)) == bool(own)


def test_an_error_ends_a_patch():
    item = Base()
    with pytest.raises(KeyError), patched(item, "value", 1):
        raise KeyError
    assert vars(item) == {}


def test_a_builtin_is_shadowed_only_where_no_global_has_its_name():
    namespace = {"len": "own"}
    with shadowed_builtin(namespace, "len", 1), shadowed_builtin(namespace, "range", 2):
        assert namespace == {"len": "own", "range": 2}
    assert namespace == {"len": "own"}
