"""Functions as JSON: their printed text, with the names and source lines that printing leaves out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lastuse.errors import ProgramError
from lastuse.internals import OpOverload, defining_module, has_kernel, short_name_of
from lastuse.ir.nodes import Block, Function, Op, Source, Var, map_variables
from lastuse.ir.parser import parse_function
from lastuse.ir.printer import function_text, type_text
from lastuse.ops import registry
from lastuse.ops.resolve import overload

_STRUCTURAL = frozenset(["for", "while", "if", "drop", "dup"])
# The dispatcher's operators that do more than compute: they reach files, the terminal or raw addresses.
_REACHING = frozenset(
    """from_file _print _cufft_set_plan_cache_max_size _cufft_clear_plan_cache _backward set_data set_ set
    _reshape_alias _reshape_alias_copy _nested_view_from_buffer _nested_view_from_buffer_copy""".split()
)


def defined(block: Block) -> list[Var]:
    """List a block's variables in a fixed order, by which the rest of a file refers to them."""
    found = list(block.params)
    for op in block.walk():
        found += [*op.results, *(var for inner in op.blocks for var in inner.params)]
    return found


def encode_function(function: Function) -> dict[str, Any]:
    """Turn a function into data that JSON can hold."""
    sources = [(op.source.file, op.source.line, op.source.module) for op in function.body.walk()]
    variables = defined(function.body)
    return {
        "text": function_text(function),
        "names": [var.name for var in variables],
        "recomputed": [number for number, var in enumerate(variables) if var.recomputed],
        "sources": sources,
    }


def decode_function(data: dict[str, Any], params: Sequence[Var] | None = None) -> Function:
    """Rebuild a function from `encode_function`'s data.

    Raises `ProgramError` if it is malformed, or calls what a file may not. `params` replace its own.
    """
    function = parse_function(data["text"])
    if reason := refusal(function):
        raise ProgramError(reason)
    pairs = zip(defined(function.body), data["names"], strict=True)
    recomputed = set(data.get("recomputed", ()))
    renamed = {
        var: Var(str(name), var.type, number in recomputed) for number, (var, name) in enumerate(pairs)
    }
    if params is not None:
        if [type_text(var.type) for var in params] != [type_text(var.type) for var in function.body.params]:
            raise ProgramError("the program does not take what it is given")
        renamed.update(zip(function.body.params, params, strict=True))
    sources = [Source(str(file), int(line), str(module)) for file, line, module in data["sources"]]
    if len(sources) != sum(1 for _ in function.body.walk()):
        raise ProgramError("there is not one source line for each operation")
    body = _labelled(function.body, renamed, iter(sources))
    return Function("main", body, frozenset(map(renamed.__getitem__, function.borrowed)))


def _labelled(block: Block, renamed: dict[Var, Var], sources: Iterator[Source]) -> Block:
    def rename(argument: Any) -> Any:
        return map_variables(argument, renamed.__getitem__)

    ops = []
    for op in block.ops:
        source, kwargs = next(sources), {key: rename(value) for key, value in op.kwargs.items()}
        blocks = tuple(_labelled(inner, renamed, sources) for inner in op.blocks)
        ops.append(Op(op.name, rename(op.args), kwargs, rename(op.results), source, blocks, op.unpack))
    return Block(rename(block.params), tuple(ops), rename(block.results))


def refusal(function: Function) -> str:
    """Return why a file may not hold this function, or "" if it may."""
    for name in dict.fromkeys(op.name for op in function.body.walk()):
        if "." not in name:
            allowed = name in _STRUCTURAL
        else:
            allowed = (found := overload(name)) is None or _is_harmless(found)
        if not allowed:
            advice = "" if name.startswith("aten.") else "; declare it with lastuse.register_op to allow it"
            return f"the program calls {name}, which a saved program may not{advice}"
    return ""


def _is_harmless(op: OpOverload) -> bool:
    """ATen's tensor kernels, and the operators that this process's own code has defined or declared.

    Operators that only TorchScript has, `aten.save` among them, are not in the dispatcher. Torch's other
    namespaces have operators that load files and talk to other processes.
    """
    if op.namespace == "aten":
        return has_kernel(op) and short_name_of(op) not in _REACHING
    if op.namespace == "prims" or registry.is_declared(op):
        return True
    return (defining_module(op) or "torch").split(".")[0] != "torch"
