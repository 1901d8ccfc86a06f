"""The reconstruction of a saved capture and its plan for the restored model."""

from __future__ import annotations

from typing import Any

import torch

from lastuse.capture.capture import Capture, Donation
from lastuse.capture.effects import Effect
from lastuse.capture.state import StateGuard
from lastuse.capture.trees import Rebuilt
from lastuse.errors import ProgramError, UsageError
from lastuse.ir.nodes import Block, Var
from lastuse.ir.printer import type_text
from lastuse.ir.types import UNIT, TensorType
from lastuse.jit.as_json.plans import decode_plan
from lastuse.jit.as_json.programs import decode_function, defined
from lastuse.ops.resolve import name_of
from lastuse.plan.plan import Plan
from lastuse.saved.sizes import decode_symbols
from lastuse.saved.state import Restored, Slots
from lastuse.saved.trees import decode_tree, decode_value


class Revived:
    """A saved capture, with its parameters in the order in which the restored model's state is found."""

    def __init__(self, model: Restored, description: dict[str, Any]) -> None:
        data, self._planned = description["capture"], description["planned"]
        self._slots, self._state = Slots(model, description["tensors"]), StateGuard.of_tensors(model)
        self._tensors, self._first = self._slots.tensors(), len(data["passed"])
        block = decode_function(data["function"]).body
        for var, tensor in zip(block.params[self._first :], self._tensors, strict=True):
            _check_fits(var, tensor)
        self.capture = self._capture(data, block)
        masks = [block.params[position] for position in self._planned["masks"]]
        self.masks = tuple(map(self.capture.block.params.index, masks))

    def _capture(self, data: dict[str, Any], block: Block) -> Capture:
        outcome = decode_tree(data["outcome"])
        effects = tuple(self._effect(*item) for item in data["effects"])
        if len(Rebuilt(outcome, block.results, _Anything()).root[1]) != len(effects):
            raise ProgramError("the program's results do not match their description")
        donations = tuple(
            Donation(param, argument, decode_value(key), result)
            for param, argument, key, result in data["handovers"]
        )
        return Capture(
            block=self._reordered(block),
            symbols=decode_symbols(data["symbols"]),
            passed=tuple(map(int, data["passed"])),
            state=self._state,
            constants=(),
            result_spec=outcome,
            effects=effects,
            donations=donations,
            trained=(),
            held=dict(zip(defined(block), map(int, data["held"]), strict=True)),
        )

    def _effect(self, argument: int | None, keys: list[Any], removed: list[Any]) -> Effect:
        if argument is None:
            return Effect(self._slots, None, tuple(map(str, keys)), ())
        return Effect(None, int(argument), tuple(map(decode_value, keys)), tuple(map(decode_value, removed)))

    def plan(self) -> Plan:
        """Decode the saved plan, with its parameters in the same order as the capture's."""
        data = self._planned["plan"]
        function = decode_function(data["function"])
        body = self._reordered(function.body)
        if [var.type for var in body.params[: len(self.capture.block.params)]] != [
            var.type for var in self.capture.block.params
        ]:
            raise ProgramError("the plan does not take what its program takes")
        return decode_plan(data, function.with_body(body), defined(function.body))

    def _reordered(self, block: Block) -> Block:
        """Put the parameters in the state guard's order. That may also find tensors of global hooks."""
        params, end = block.params, self._first + len(self._tensors)
        by_tensor = dict(zip(map(id, self._tensors), params[self._first : end], strict=True))
        state = [by_tensor.pop(id(tensor), Var("unused", UNIT)) for tensor in self._state.tensors]
        if by_tensor or len(set(map(id, self._tensors))) < len(self._tensors):
            raise UsageError("the loaded model's tensors must stay ordinary tensors, and apart")
        return Block((*params[: self._first], *state, *params[end:]), block.ops, block.results)


class _Anything(list[Any]):
    """A stand-in for the arguments, to which a result may refer."""

    def __getitem__(self, position: Any) -> Any:
        return None


def _check_fits(var: Var, tensor: torch.Tensor) -> None:
    found = TensorType(name_of(tensor.dtype), tuple(tensor.shape), tensor.stride(), str(tensor.device))
    wanted = var.tensor
    alike = (found.dtype, found.shape, found.device) == (wanted.dtype, wanted.shape, wanted.device)
    if not alike or (tensor.numel() and not found.has_strides(wanted.strides)):
        raise UsageError(
            f"the loaded program needs {var.name} as {type_text(wanted)}, not {type_text(found)}; "
            "convert the model before compiling and saving it"
        )
