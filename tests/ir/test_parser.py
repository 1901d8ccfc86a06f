import math
import random
import subprocess
import sys

import pytest
import sympy

from lastuse.errors import ProgramError
from lastuse.ir.count_checker import check_counts
from lastuse.ir.nodes import Block, Function, Name, Op, Var
from lastuse.ir.parser import parse_function, parse_program
from lastuse.ir.printer import function_text
from lastuse.ir.sizes import floor_divide, symbol
from lastuse.ir.types import SizeType, TensorType, tensor

N, M = symbol("n"), symbol("m")
SIZES = (
    N,
    2 * N + 1,
    N * N * M,
    floor_divide(N + 3, 4),
    3 * floor_divide(N, 2),
    N % 5,
    M - 2 * N,
    sympy.Min(N, 8),
)
CONSTANTS = (
    None,
    True,
    -3,
    1e-12,
    -0.0,
    2.0,
    math.inf,
    -math.inf,
    1 - 2j,
    'a "b" // \\ é\n',
    Name("int64"),
    ((), (1,)),
)
PROGRAM = """lowered
type List[A] { Nil, Cons(A, List[A]) }
extern @f(Int) -> Int

def @main(%xs: List[Int]) {
  let %r: Int = match(%xs, Cons(_, Nil), _) {
    let %x: Int = field(%xs, 0);
    drop(%xs);
    let %y: Int = extern(@f, %x);
    %y
  } {
    drop(%xs);
    0
  };
  %r
}"""


def test_a_flat_function_reads_back_exactly():
    x, m = Var("x", tensor("float32", (N, 4))), Var("input.1", SizeType(M))
    y = Var("x", TensorType("bfloat16", SIZES, (0, *SIZES[1:]), "cuda:1"))
    op = Op("custom.op.default", (x, *CONSTANTS, *SIZES), {"from": (m, math.nan)}, (y,), unpack=True)
    function = Function("main", Block((x, m), (op,), (y, None)), frozenset([x]))
    again = parse_function(function_text(function))
    (read,) = again.body.ops
    assert function_text(again) == function_text(function)
    assert read.args[1:] == op.args[1:]
    assert list(map(type, read.args)) == list(map(type, op.args))
    assert (read.unpack, read.result.type, again.borrowed) == (True, y.type, {again.body.params[0]})


def test_a_program_reads_back_without_torch():
    code = "import sys, lastuse.ir.parser as p; print(p.parse_program(sys.argv[1]))"
    code += "; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, PROGRAM], capture_output=True, text=True, check=True)
    assert done.stdout == PROGRAM + "\nFalse\n"


@pytest.mark.parametrize(
    "body",
    [
        "a.b(${__import__}); ()",
        "a.b(${n}); ()",
        "a.b(${1 / 0}); ()",
        "a.b(${lambda}); ()",
        "a.b(%y); ()",
        "launch(); ()",
        "drop(1); ()",
        "for(1) { () }; ()",
        "let %r: Int = call(@nothing); %r",
        "let %r: Int = call(@main, 1); %r",
        "let %r: Int = construct(Some); %r",
        'let %r: Int = field(1, "x"); %r',
        "if(true) { let %y: Int = a.b(); () } { () }; %y",
        "a.b(" + "[" * 5000,
    ],
)
def test_malformed_text_is_refused(body):
    with pytest.raises(ProgramError):
        parse_program(f"def @main() {{ {body} }}")


def test_damaged_text_is_read_or_refused():
    chance, refused = random.Random(0), 0
    for _ in range(1500):
        words = PROGRAM.replace("(", " ( ").replace(")", " ) ").split()
        words[chance.randrange(len(words))] = chance.choice([*words, "", '"', "${", "|", "-"])
        try:
            check_counts(parse_program(" ".join(words)))
        except ProgramError:
            refused += 1
    assert 1000 < refused < 1500


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("drop(%xs);\n    0", "0", "same variables"),
        ("drop(%xs);\n    0", "drop(%xs, %xs); 0", "without being owned"),
        ("let %x: Int", "drop(%xs); let %x: Int", "after it was given up"),
        ("let %r", "let %more: List[Int] = dup(%xs); let %r", "never dropped"),
        ("(%xs: ", "(borrowed %xs: ", "without being owned"),
        ("let %r", "let borrowed %more: List[Int] = dup(%xs); let %r", "part of a borrowed"),
    ],
)
def test_inexact_releases_are_refused(old, new, words):
    check_counts(parse_program(PROGRAM))
    with pytest.raises(ProgramError, match=words):
        check_counts(parse_program(PROGRAM.replace(old, new)))
