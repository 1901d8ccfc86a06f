"""Run a planned call's forward again as eager does, for the gradients that a plan cannot give.

Those are gradients that are themselves differentiated, batches of gradients, and the gradient that comes to
one result from another. The model's own Python runs on the inputs, state and settings that the call had, and
what it changes is undone. The graph that this makes is autograd's own, and no budget bounds it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from lastuse.capture.capture import LOCK
from lastuse.capture.containers import entries
from lastuse.capture.effects import argument_containers
from lastuse.capture.overrides import overridden, through_autograd
from lastuse.capture.specs import BackReference, Same, Spec, leaf_paths, parts_in
from lastuse.capture.trees import Flattened, Rebuilt
from lastuse.devices.settings import choosing_kernels_as
from lastuse.differentiable.model_state import ModelState
from lastuse.errors import UsageError
from lastuse.internals import (
    CHECKPOINT_HOOKS,
    function_modes,
    gradient_hooks,
    keeps_graph,
    no_saved_tensor_hooks,
    outside_vmap,
    pop_function_mode,
    push_function_mode,
)
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher

Edge = tuple[Node, int]  # an autograd node, and which of its forward's results


class _Nesting(threading.local):
    """How many reruns this thread is inside."""

    depth = 0


_local = _Nesting()


def is_rerunning() -> bool:
    """Whether this thread is in a rerun, where no call is planned."""
    return _local.depth > 0


@contextmanager
def _unplanned() -> Iterator[None]:
    _local.depth += 1
    try:
        yield
    finally:
        _local.depth -= 1


class Original:
    """The model's own code for one call, with what surrounded that call."""

    def __init__(self, dispatcher: Dispatcher, call: BoundCall) -> None:
        self._function, self._call = dispatcher.captures.target.call, call
        self._state, self._modes = ModelState.of(call.capture, dispatcher), function_modes()

    def rerun(self, before: Mapping[int, Tensor]) -> Rerun:
        """Run forward again under autograd.

        `before` has the earlier values of the inputs that the call wrote, by position.
        """
        call = self._call
        with outside_vmap(), no_saved_tensor_hooks(), torch.enable_grad():
            positions = {*call.capture.trained, *before}
            own = {at: _substitute(call.inputs[at], before.get(at)) for at in positions}
            for at in call.capture.trained:  # the caller may have frozen it since
                own[at].requires_grad_()
            leaves = self._run(own)
        if any(getattr(leaves.get(at), "grad_fn", None) is None for at in call.capture.seeds):
            raise UsageError(
                "this gradient needs the model's forward to run again, and it now gives other results than "
                "at the planned call; make that call on the model without lastuse"
            )
        rerun = Rerun(
            {at: leaves[at] for at in call.capture.seeds}, {at: own[at] for at in call.capture.trained}
        )
        reached = _edges_behind(list(rerun.results.values()), set(map(_edge, rerun.inputs.values())))
        for at in call.capture.trained:
            if call.inputs[at].requires_grad and _edge(call.inputs[at]) in reached:
                raise UsageError(
                    f"scripted or native code uses {call.capture.block.params[at].name}, so this gradient "
                    "cannot go through a planned call; make that call on the model without lastuse"
                )
        return rerun

    def _run(self, own: Mapping[int, Tensor]) -> dict[int, Any]:
        """The leaves of the result and of the effects, by their positions in the capture."""
        call, capture = self._call, self._call.capture
        leaves = list(call.leaves)
        for position, at in enumerate(capture.passed):
            leaves[at] = own.get(position, leaves[at])
        arguments = Rebuilt(call.entry.key.spec, leaves)
        swap: Any = _Swap({id(call.inputs[at]): own[at] for at in own if at >= len(capture.passed)})
        with LOCK, self._state.restored():
            with (
                _unplanned(),
                choosing_kernels_as(call.entry.key.settings),
                _pushed(self._modes),
                overridden(*CHECKPOINT_HOOKS, lambda *_: nullcontext()),  # or it would run again outside
                through_autograd(swap),
                swap,
            ):
                result = self._function(*arguments.root[0], **arguments.root[1])
            containers, values = argument_containers(arguments.nodes), []
            for effect in capture.effects:
                found = entries(effect.container if effect.argument is None else containers[effect.argument])
                values.append(tuple(found[key] for key in effect.keys))
            known: dict[int, Spec] = {
                id(part.item): part for part in parts_in(capture.result_spec) if isinstance(part, Same)
            }
            known.update(
                {id(node): BackReference(at, is_outer=True) for at, node in enumerate(arguments.nodes)}
            )
            outcome = Flattened((result, tuple(values)), known=known)
        return _leaves_like(capture.result_spec, outcome)


class Rerun:
    """The autograd graph of one rerun, from the trained `inputs` to the seeds' `results`, both by position.

    The caller sees the whole gradient of each `watched` result, and may change it. So backward stops there,
    and goes on from what the caller has made of it.
    """

    def __init__(self, results: dict[int, Tensor], inputs: dict[int, Tensor]) -> None:
        self.results, self.inputs = results, inputs
        self.watched: set[int] = set()
        self._undo = ExitStack()

    def watch(self, position: int, hooks: dict[int, Callable[..., Any]]) -> None:
        """Note that the caller watches a result's gradient.

        `hooks` are the caller's on that result. The model's own must run before them, and only once.
        """
        if position in self.watched:
            return
        self.watched.add(position)
        if inner := gradient_hooks(self.results[position]):
            self._undo.callback(_replace_hooks, hooks, dict(hooks))
            self._undo.callback(_replace_hooks, inner, dict(inner))
            _replace_hooks(hooks, {**inner, **hooks})
            inner.clear()

    def close(self) -> None:
        """Put back the hooks that `watch` has moved."""
        self._undo.close()

    def to_results(self, position: int, gradient: Tensor, watched: Sequence[int]) -> dict[int, Tensor | None]:
        """Compute what one result's gradient adds to those of the nearest watched results behind it."""
        stops = {_edge(self.results[at]): at for at in watched}
        reached = _edges_behind([self.results[position]], stops.keys())
        targets = {at: self.results[at] for edge, at in stops.items() if edge in reached}
        return self._backward({position: gradient}, targets, dict.fromkeys(targets), retains=True)

    def to_inputs(self, given: dict[int, Tensor]) -> dict[int, Tensor | None]:
        """Compute the inputs' gradients from those of the results."""
        totals = {at: given.get(at) for at in self.watched}
        return self._backward(given, self.inputs, totals, retains=keeps_graph() or torch.is_grad_enabled())

    def _backward(
        self,
        given: dict[int, Tensor],
        targets: dict[int, Tensor],
        replaced: dict[int, Tensor | None],
        retains: bool,
    ) -> dict[int, Tensor | None]:
        """Each result in `replaced` passes on the gradient given there, in place of what comes to it."""
        if not targets:
            return {}
        with _unplanned(), ExitStack() as stack:
            for at, gradient in replaced.items():
                node, number = _edge(self.results[at])
                stack.enter_context(node.register_prehook(partial(_with_item, number, gradient)))
            found = torch.autograd.grad(
                [self.results[at] for at in given],
                list(targets.values()),
                list(given.values()),
                retain_graph=retains,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        return dict(zip(targets, found, strict=True))


class _Swap(TorchFunctionMode):
    """The mode that gives torch's functions other tensors for some of the model's, which it knows by `id`."""

    def __init__(self, substitutes: dict[int, Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def swapped(self, item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(self.swapped, item))
        if type(item) is dict:
            return {key: self.swapped(part) for key, part in item.items()}
        return self._substitutes.get(id(item), item)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self.swapped(args), **self.swapped(kwargs or {}))


def _substitute(tensor: Tensor, before: Tensor | None) -> Tensor:
    """A tensor for the rerun alone. A backward that stops there runs none of the input's hooks."""
    if before is None:
        return tensor.view_as(tensor)
    copy = tensor.clone()
    copy.detach().copy_(before)
    return copy


def _leaves_like(spec: Spec, outcome: Flattened) -> dict[int, Any]:
    """The outcome's leaves by their positions in `spec`, where a number that varies is a leaf too."""
    paths = {path: outcome.leaves[at] for at, path in leaf_paths(outcome.spec)}
    return {at: paths[path] for at, path in leaf_paths(spec) if path in paths}


@contextmanager
def _pushed(modes: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for mode in modes:
            push_function_mode(mode)
            stack.callback(pop_function_mode)
        yield


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _edges_behind(results: Sequence[Tensor], stops: Collection[Edge]) -> set[Edge]:
    """Those that a backward from the results reaches, if it goes no further than the `stops`."""
    reached, waiting = set[Edge](), [edge for item in results for edge in _edge(item)[0].next_functions]
    while waiting:
        node, number = waiting.pop()
        if node is not None and (node, number) not in reached:
            reached.add((node, number))
            if (node, number) not in stops:
                waiting += node.next_functions
    return reached


def _with_item(position: int, item: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _replace_hooks(table: dict[int, Any], hooks: dict[int, Any]) -> None:
    table.clear()
    table.update(hooks)
