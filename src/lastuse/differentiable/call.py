"""One differentiable call, as one node of autograd's graph."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from lastuse.capture.capture import Capture
from lastuse.differentiable.choice import Chooser
from lastuse.differentiable.links import link, second_backward_error
from lastuse.differentiable.pending import PendingCall
from lastuse.differentiable.program import Joint
from lastuse.differentiable.split import SplitCapture
from lastuse.internals import is_in_checkpoint, keeps_graph, no_saved_tensor_hooks
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.shared_budget import SharedBudget
from lastuse.jit.variants import INFERENCE, Variant

_choosers: WeakKeyDictionary[Capture, Chooser] = WeakKeyDictionary()


class ViewsAnArgument(Exception):
    """The signal that a call returns a view of an argument. Planned, autograd lets neither be written."""


def prepare_with_gradients(
    dispatcher: Dispatcher,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shared: SharedBudget | None = None,
    declines_views: bool = False,
) -> PreparedCall:
    """Find or make the capture and the plan of a call with gradients.

    `shared` is the budget of the call around this one, if that runs as Python. With `declines_views` it may
    raise `ViewsAnArgument`.
    """
    with no_saved_tensor_hooks():
        call = dispatcher.bind(args, kwargs)

    def prepare(variant: Variant) -> PreparedCall:
        if shared:
            return shared.prepare(dispatcher, call, variant)
        return dispatcher.prepare_bound(call, lambda _: variant)

    if not call.capture.seeds:
        return prepare(INFERENCE)
    if call.capture not in _choosers:
        _choosers[call.capture] = Chooser(SplitCapture(call.capture, call.sizes), dispatcher.seed_habits)
    chooser = _choosers[call.capture]
    if declines_views and chooser.split.views_an_argument:
        raise ViewsAnArgument
    if shared and not shared.may_save_activations():
        return prepare(chooser.without_backward())
    return chooser.prepare(call, dispatcher.settings, prepare)


def call_with_gradients(
    dispatcher: Dispatcher,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shared: SharedBudget | None,
    declines_views: bool,
) -> Any:
    """Make a call with gradients, and tie its results into autograd's graph."""
    prepared = prepare_with_gradients(dispatcher, args, kwargs, shared, declines_views)
    capture = prepared.call.capture
    if not capture.seeds:
        return prepared.run()
    assert isinstance(prepared.variant, Joint)
    # The model may itself ask for the gradient of an argument.
    trained = [prepared.call.inputs[at].requires_grad_() for at in capture.trained]
    pending = PendingCall(dispatcher, prepared.call, prepared.variant, _choosers[capture], shared)
    results = pending.forward(prepared)
    if len(capture.seeds) == 1:
        (results[capture.seeds[0]],) = _CallNode.apply(pending, [results[capture.seeds[0]]], *trained)
        return prepared.finish(results)
    handles = _CallNode.apply(pending, [results[at].detach() for at in capture.seeds], *trained)
    tracked, split = dict(zip(capture.seeds, handles, strict=True)), prepared.variant.split
    for at, sources in split.sources.items():
        results[at] = link(at, results[at], tracked[at], [results[source] for source in sources])
    pending.intermediates = [ref(results[at]) for at in split.intermediates]
    return prepared.finish(results)


class _CallNode(torch.autograd.Function):
    """The node that ties a call's results to its inputs. Forward has run by then."""

    @staticmethod
    def forward(
        ctx: Any, pending: PendingCall, results: list[Tensor], *trained: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        if is_in_checkpoint():  # a mark, by which it notices a second run that is not planned as this is
            ctx.save_for_backward(torch.empty(0, 0, 0, dtype=torch.int8))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pending: PendingCall | None = ctx.pending
        if pending is None:
            raise second_backward_error()
        found = pending.backward(gradients, [node for node, _ in ctx.next_functions])
        if not keeps_graph():
            ctx.pending = None
        return None, None, *found
