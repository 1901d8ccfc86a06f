"""One run of a model on stand-ins: from its arguments to its results, its effects and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from lastuse.capture.cache_misses import CacheMisses
from lastuse.capture.containers import holder_of
from lastuse.capture.effects import Effect, EffectTracker, SetUp, argument_containers
from lastuse.capture.functions import at_example
from lastuse.capture.generators import refusing_numpy_draws
from lastuse.capture.listening import Listener
from lastuse.capture.natives import Watch
from lastuse.capture.placeholders import holds_placeholder, in_own_context, is_module
from lastuse.capture.profiling import listener_paused
from lastuse.capture.reads import Reads
from lastuse.capture.specs import (
    NOTHING,
    BackReference,
    Immutable,
    Instance,
    Leaf,
    Number,
    Same,
    Spec,
    parts_in,
)
from lastuse.capture.stand_ins import StandIn, UnknownText
from lastuse.capture.state import Findings
from lastuse.capture.stray_changes import undo_stray_changes
from lastuse.capture.survey import Survey
from lastuse.capture.tracing import Tracer
from lastuse.capture.trees import Flattened, Rebuilt
from lastuse.errors import CaptureError
from lastuse.internals import DisableTorchFunction, no_modes
from lastuse.memory.access import is_same_view


@dataclass(frozen=True)
class Target:
    """What is captured: `call`, whose code is reached from `roots`.

    Backward is captured too: with `loss_of` from that loss, and if it is `differentiable` from every result.
    """

    call: Callable[..., Any]
    roots: tuple[Any, ...]
    loss_of: Callable[[Any], torch.Tensor] | None = None
    names: tuple[str, ...] = ()  # of the positional arguments
    meta_device: str = "meta"  # where tensors on the meta device are taken to be
    differentiable: bool = False

    @property
    def is_training(self) -> bool:
        """Whether backward is captured too."""
        return self.loss_of is not None or self.differentiable


@dataclass(frozen=True)
class Donation:
    """A donated input: `param`, which the call replaces by its `result` in the container `argument`."""

    param: int
    argument: int
    key: Any
    result: int


@dataclass
class Run:
    """The function that is traced, and what it finds out. Its first inputs are the leaves in `passed`."""

    target: Target
    arguments: Flattened
    passed: tuple[int, ...]
    state: Survey
    listener: Listener
    findings: Findings = field(default_factory=Findings)
    result_spec: Spec = NOTHING
    effects: tuple[Effect, ...] = ()
    donations: tuple[Donation, ...] = ()
    trained: tuple[int, ...] = ()
    seeds: tuple[int, ...] = ()

    def __call__(self, tracer: Tracer) -> list[Any]:
        leaves = list(self.arguments.leaves)
        for at, value in zip(self.passed, tracer.inputs, strict=False):
            leaves[at] = value
        arguments = Rebuilt(self.arguments.spec, leaves)
        listener = self.listener
        with listener.patching(tracer.sizes_vary):
            tracker = EffectTracker(self.state, argument_containers(arguments.nodes), listener)
            with (
                self._leaving_no_placeholder(),
                tracker.undoing(),
                refusing_numpy_draws(listener.reads),
                listener.hearing(CacheMisses(tracer, tracker, listener)),
            ):
                call = partial(self.target.call, *arguments.root[0], **arguments.root[1])
                result = in_own_context(call, listener.reads.has_reached)
                gradients = self._differentiate_loss(tracer, result)
                effects, values, outcome = self._outcome(tracker, arguments, result)
                if self.target.differentiable:
                    gradients = self._differentiate_results(tracer, outcome.leaves)
                    _check_same_outcome(outcome, self._outcome(tracker, arguments, result)[2])
        _check_arrays_unchanged(arguments, listener.reads, tracer)
        _check_results(outcome, tracer)
        for twins in tracer.recorder.twins:
            listener.reads.pinned += twins
            listener.reads.watches.append(Watch.of("the .data of a tensor", partial(is_same_view, *twins)))
        self.findings = self._findings(tracker, effects, outcome, tracer)
        if self.target.is_training:
            _check_gradients_unseen(outcome.leaves)
        self.result_spec, self.effects = outcome.spec, tuple(effects)
        self.donations = _donations(
            tracker, effects, values, tracer.inputs[: len(self.passed)], outcome.leaves
        )
        if tracer.functions.log is not None:
            tracer.functions.log.append(_at_example(outcome.spec, outcome.leaves))
        return [*outcome.leaves, *gradients]

    @contextmanager
    def _leaving_no_placeholder(self) -> Iterator[None]:
        """Clean up beyond the survey. A call whose capture fails runs as Python, and must start afresh."""
        reads = self.listener.reads
        undo = partial(undo_stray_changes, reads, self.state, self.listener.attributes.foreign)
        try:
            yield
            if beyond := undo(None):
                raise beyond
            if cache := reads.caches.remove_placeholders():
                raise CaptureError(f"the model fills the cache of {cache}; an eager call must fill it first")
        except BaseException as error:
            undo(error)
            reads.caches.remove_placeholders()
            raise

    def _outcome(
        self, tracker: EffectTracker, arguments: Rebuilt, result: Any
    ) -> tuple[list[Effect], list[tuple[Any, ...]], Flattened]:
        """The effects, their values, and those taken apart together with the result."""
        with listener_paused():
            effects, values = tracker.changes()
            known: dict[int, Spec] = {
                key: Same(item) for key, item in self.state.objects.items() if not isinstance(item, tuple)
            }
            known.update(
                {id(node): BackReference(at, is_outer=True) for at, node in enumerate(arguments.nodes)}
            )
            outcome = Flattened((result, tuple(values)), known=known)
            if any(getattr(item, "__closure__", None) for item in outcome.shared):
                pairs = zip(effects, values, strict=True)
                raise SetUp(
                    [
                        pair
                        for pair in pairs
                        if pair[0].argument is None and not Flattened(pair[1], known=known).leaves
                    ]
                )
            if any(_holds_stand_ins(item) for item in outcome.shared if id(item) not in known):
                raise CaptureError(
                    "the model returns or stores a module or a function with tensors that it makes"
                )
        return effects, values, outcome

    def _findings(
        self, tracker: EffectTracker, effects: list[Effect], outcome: Flattened, tracer: Tracer
    ) -> Findings:
        own = [effect for effect in effects if effect.argument is None]
        named = [part.item for part in parts_in(outcome.spec) if isinstance(part, Same)]
        named += [holder_of(effect.container) for effect in own]
        read = {*tracer.functions.touched, *tracer.recorder.unswapped, *map(id, outcome.leaves)}
        discarded = {
            (id(holder_of(container)), key)
            for container, key, old in tracker.replaced(own)
            if type(old) is torch.Tensor and id(old) not in read and not vars(old)
        }
        return Findings(named, discarded, self.listener.attributes.foreign)

    def _differentiate_loss(self, tracer: Tracer, result: Any) -> list[torch.Tensor]:
        if self.target.loss_of is None:
            return []
        loss = self.target.loss_of(result)
        return self._gradients(tracer, [loss], [torch.ones_like(loss, memory_format=torch.preserve_format)])

    def _differentiate_results(self, tracer: Tracer, leaves: list[Any]) -> list[torch.Tensor]:
        if any(getattr(item, "grad_fn", None) for item in tracer.inputs):
            raise CaptureError("the model writes a value that needs a gradient into an argument or a buffer")
        self.seeds = tuple(at for at, leaf in enumerate(leaves) if getattr(leaf, "grad_fn", None))
        seeds = [leaves[at] for at in self.seeds]
        incoming = [torch.empty_like(seed) for seed in seeds]
        return [*incoming, *self._gradients(tracer, seeds, incoming)]

    def _gradients(self, tracer: Tracer, results: list[Any], incoming: list[Any]) -> list[torch.Tensor]:
        found = tracer.gradients(results, incoming)
        self.trained = tuple(sorted(found))
        return [found[at] for at in self.trained]


def _holds_stand_ins(item: Any) -> bool:
    if not isinstance(item, torch.nn.Module | partial | MethodType | FunctionType):
        return False
    reads = Reads([item], lambda cls: False)
    found = (*reads.pinned, *(value for held in reads.held for value in held.before.values()))
    return any(type(value) is StandIn for value in found)


def _check_arrays_unchanged(arguments: Rebuilt, reads: Reads, tracer: Tracer) -> None:
    """The model has copies of the arrays among its arguments, and `from_numpy` gives a copy of any."""
    lent = [tensor for root, tensor in tracer.recorder.borrowed.items() if root in tracer.recorder.written]
    arrays = [*(array for array, _ in arguments.arrays), *reads.fixed.values()] if lent else []
    with no_modes(), DisableTorchFunction():
        pairs = product([item for item in arrays if isinstance(item, np.ndarray)], lent)
        is_written = any(np.may_share_memory(array, tensor.numpy()) for array, tensor in pairs)
    if is_written or any(array.tobytes() != data for array, data in arguments.arrays):
        raise CaptureError("the model writes to a NumPy array, which a planned call would skip; use a tensor")


def _check_results(outcome: Flattened, tracer: Tracer) -> None:
    texts = (part.value for part in parts_in(outcome.spec) if isinstance(part, Immutable))
    if any(isinstance(text, str) and UnknownText.TEXT in text for text in texts):
        raise CaptureError("Python code needs the value of a tensor, for text that it returns or stores")
    keys = [key for part in parts_in(outcome.spec) if isinstance(part, Instance) for key, _ in part.items]
    if holds_placeholder(keys, is_module):
        raise CaptureError("Python code needs the value of a tensor or a size, for a key that it returns")
    for tensor in (*tracer.inputs, *outcome.leaves):
        if isinstance(tensor, StandIn) and (name := tensor.given_attribute()):
            raise CaptureError(
                f"the model sets the attribute {name} of a tensor, which a planned call would skip"
            )


def _check_same_outcome(before: Flattened, after: Flattened) -> None:
    """A differentiable call makes its changes to Python objects when forward ends."""
    if before.spec != after.spec or list(map(id, before.leaves)) != list(map(id, after.leaves)):
        raise CaptureError("a hook or a custom function changes Python objects during backward")


def _check_gradients_unseen(leaves: list[Any]) -> None:
    """A planned backward gives a `.grad` to the call's inputs alone."""
    for leaf in leaves:
        is_made = isinstance(leaf, StandIn) and not leaf.is_input
        if is_made and leaf.requires_grad and (leaf.is_leaf or leaf.retains_grad):
            raise CaptureError("the model returns or stores a tensor of its own that is to get a .grad")


def _donations(
    tracker: EffectTracker,
    effects: list[Effect],
    values: list[tuple[Any, ...]],
    inputs: list[Any],
    results: list[Any],
) -> tuple[Donation, ...]:
    params = {id(item): at for at, item in enumerate(inputs) if isinstance(item, torch.Tensor)}
    made = {
        id(item): at for at, item in enumerate(results) if isinstance(item, StandIn) and not item.is_input
    }
    return tuple(
        Donation(params[id(old)], effect.argument, key, made[id(value)])
        for effect, new in zip(effects, values, strict=True)
        if effect.argument is not None
        for key, value in zip(effect.keys, new, strict=True)
        if id(old := tracker.before[effect.argument].get(key)) in params and id(value) in made
    )


def _at_example(spec: Any, leaves: list[Any]) -> Hashable:
    """A description with the same form whether its numbers are variable or not."""
    match spec:
        case Leaf(position):
            return at_example(leaves[position])
        case Immutable(_, value):
            return at_example(value)
        case Number(cls, text):
            return at_example(cls(text))
        case tuple():
            return tuple([_at_example(part, leaves) for part in spec])
    return None if isinstance(spec, Same) else spec
