"""The runner protocol, on functions of kernels, loops and conditions."""

import weakref

import pytest
import torch
from program_support import ENGINES

from lastuse.engines import build_runner
from lastuse.ir.nodes import Program
from lastuse.ir.parser import parse_function
from lastuse.passes.release import release

pytestmark = pytest.mark.parametrize("engine", ENGINES)
_seen = []


@torch.library.custom_op("lastuse_engine_test::watch", mutates_args=())
def _watch(x: torch.Tensor) -> torch.Tensor:
    result = x + 1
    _seen.append((weakref.ref(result.untyped_storage()), sum(ref() is not None for ref, _ in _seen)))
    return result


WATCH = "lastuse_engine_test.watch.default"


def runner(text, engine):
    _seen.clear()
    return build_runner(Program({"main": release(parse_function(text))}), engine)


class Cursor(list):
    def __setitem__(self, _, number):
        self.append(number)


def test_loops_sizes_keywords_and_the_cursor(engine):
    run = runner(
        """def @main(borrowed %x: Tensor[(n, 2), float32]) {
          let %out: Tensor = lastuse.empty([${n}, 2], [0, 1], float32, "cpu");
          for(${n}, 3) { |%i: Size[i], %k: Size[k]|
            let %from: Tensor = aten.narrow.default(%x, 0, ${i}, %k);
            let %to: Tensor = aten.narrow.default(%out, 0, %i, ${k});
            aten.add.out(%from, %from, alpha=2, out=%to);
            ()
          };
          let (%a: Tensor, %b: Tensor) = aten.chunk.default(%out, 2, 1);
          (%a, [%b, %x], none, ${(n / 2)})
        }""",
        engine,
    )
    x, cursor = torch.randn(5, 2), Cursor()
    inputs = [x]
    first, (second, same), nothing, half = run(inputs, cursor)
    torch.testing.assert_close(torch.cat([first, second], 1), 3 * x)
    assert (inputs, same is x, nothing, half) == ([], True, None, 2)
    assert cursor == [0, 2, 3, 4, 2, 3, 4, 6]


@pytest.mark.parametrize("condition", [True, False])
def test_what_an_arm_returns_moves_out_of_it(engine, condition):
    run = runner(
        f"""def @main(borrowed %x: Tensor, %c: Bool) {{
          let %a: Tensor = {WATCH}(%x);
          let %b: Tensor = if(%c) {{ %a }} {{ let %t: Tensor = {WATCH}(%x); %t }};
          let %d: Tensor = {WATCH}(%b);
          let %e: Tensor = {WATCH}(%d);
          let %f: Tensor = if(%c) {{ %e }} {{ %x }};
          (%f, %e)
        }}""",
        engine,
    )
    chosen, last = run([torch.zeros(1), condition], [0])
    assert (chosen.item(), last.item()) == (3 * condition, 3)
    assert [alive for _, alive in _seen] == [0] * (2 - condition) + [1, 1]


def test_a_while_loop(engine):
    run = runner(
        """def @main(%x: Tensor) {
          while() { let %more: Tensor = aten.lt.Scalar(%x, 100); %more } { aten.mul_.Scalar(%x, 2); () };
          %x
        }""",
        engine,
    )
    assert run([torch.tensor(3)], [0])[0].item() == 192


def test_an_error_passes_as_it_is_and_holds_no_tensor(engine):
    run = runner(
        f"""def @main(%x: Tensor) {{
          let %a: Tensor = {WATCH}(%x);
          let %b: Tensor = aten.mm.default(%a, %x);
          (%a, %b)
        }}""",
        engine,
    )
    cursor = [0]
    with pytest.raises(RuntimeError, match="matrix") as caught:
        run([torch.ones(2)], cursor)
    assert (cursor, _seen[0][0](), caught.tb is not None) == ([1], None, True)
