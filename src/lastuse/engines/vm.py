"""The engine that runs register bytecode. Its calls are kept on a stack of its own, not on Python's."""

from __future__ import annotations

from typing import Any

from lastuse.engines.bytecode import Bytecode, Opcode, assemble
from lastuse.engines.linker import Linker, fits
from lastuse.ir.runner import Cursor
from lastuse.refcount import heap
from lastuse.refcount.calls import MAX_DEPTH, call_foreign, note_failure, too_deep
from lastuse.refcount.objects import TailCall

# As plain integers, which compare faster.
KERNEL, PRIMITIVE, FORGET, DROP, MOVE, UNPACK, JUMP, UNLESS, UNLESS_FITS, CALL, TAIL_CALL, RETURN = map(
    int, Opcode
)


def load(linker: Linker) -> None:
    """Assemble each function, and make the virtual machine its entry point."""
    for name, function in linker.program.functions.items():
        code = linker.codes[name]
        code.bytecode = assemble(function, linker)
        code.entry = _entry(code.bytecode)


def _entry(bytecode: Bytecode) -> Any:
    return lambda args, cursor, depth: _run(bytecode, args, cursor, depth)


def _frame(bytecode: Bytecode, args: list[Any]) -> list[Any]:
    registers = bytecode.template.copy()
    registers[: len(args)] = args
    args.clear()
    return registers


def _run(bytecode: Bytecode, values: list[Any], cursor: Cursor, depth: int) -> Any:
    """Run bytecode on the arguments in `values`.

    Every instruction replaces that list, so it keeps nothing alive past the next drop.
    """
    stack: list[tuple[Bytecode, list[Any], int, int]] = []
    registers, instructions, address = _frame(bytecode, values), bytecode.instructions, 0
    try:
        while True:
            opcode, target, sources, moved, detail = instructions[address]
            address += 1
            values = []
            for index in sources:
                values.append(registers[index])
            for index in moved:
                registers[index] = None
            if opcode == KERNEL:
                function, cursor[0], keywords = detail
                if target < 0:
                    _call_kernel(function, values, keywords)
                else:
                    registers[target] = (
                        _call_kernel(function, values, keywords) if keywords else function(*values)
                    )
            elif opcode == PRIMITIVE:
                if target < 0:
                    detail(values)
                else:
                    registers[target] = detail(values)
            elif opcode == FORGET:
                pass
            elif opcode == DROP:
                heap.drop_all(values)
            elif opcode == UNLESS:
                address = address if values[0] else target
            elif opcode == UNLESS_FITS:
                address = address if fits(values[0], detail) else target
            elif opcode == MOVE:
                registers[target] = values[0]
            elif opcode == JUMP:
                address = target
            elif opcode == UNPACK:
                _unpack(values[0], detail, registers)
            elif opcode == RETURN:
                if not stack:
                    return values[0]
                bytecode, registers, address, target = stack.pop()
                instructions, registers[target] = bytecode.instructions, values[0]
            else:
                code = detail or values[0].code
                if code.bytecode is None and opcode == TAIL_CALL and not stack:
                    return TailCall(code, values)
                if opcode == CALL:
                    stack.append((bytecode, registers, address, target))
                if code.bytecode is None:
                    registers = []
                    values = [call_foreign(code, values, cursor, depth + len(stack))]
                    bytecode, registers, address, target = stack.pop()
                    instructions, registers[target] = bytecode.instructions, values[0]
                    continue
                bytecode, registers = code.bytecode, _frame(code.bytecode, values)
                instructions, address = bytecode.instructions, 0
                if len(stack) + depth >= MAX_DEPTH:
                    raise too_deep(MAX_DEPTH)
    except BaseException as error:
        note_failure(error, bytecode.ops[max(address - 1, 0)], depth)
        stack.append((bytecode, registers, address, -1))
        _unwind(stack)
        raise


def _call_kernel(function: Any, values: list[Any], keywords: tuple[str, ...]) -> Any:
    split = len(values) - len(keywords)
    return function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))


def _unpack(items: Any, targets: tuple[int, ...], registers: list[Any]) -> None:
    if len(items) != len(targets):
        raise ValueError(f"expected {len(targets)} results, but got {len(items)}")
    for target, item in zip(targets, items, strict=True):
        registers[target] = item


def _unwind(stack: list[tuple[Bytecode, list[Any], int, int]]) -> None:
    while stack:
        bytecode, registers, _, _ = stack.pop()
        owned = [registers[index] for index in bytecode.owned] if registers else []
        registers.clear()
        heap.drop_all(owned)
