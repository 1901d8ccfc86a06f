"""The optimizers of one training step, each of which has its own parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, optim

from lastuse.errors import UsageError
from lastuse.updates.hooks import slice_steps
from lastuse.updates.updater import Updater


class Updaters:
    """Several optimizers as one. They step in their order."""

    def __init__(self, optimizers: Sequence[optim.Optimizer], budget: int | str | None) -> None:
        self.optimizers = list(optimizers)
        self._updaters = [Updater(optimizer, budget) for optimizer in optimizers]
        if sum(len(updater.groups()) for updater in self._updaters) != len(self.groups()):
            raise UsageError("two of the optimizers hold the same parameter; give it to one of them")

    def groups(self) -> dict[int, dict[str, Any]]:
        """The group of each parameter, by `id`."""
        return {key: group for updater in self._updaters for key, group in updater.groups().items()}

    def owners(self) -> dict[int, Updater]:
        """The updater of each parameter, by `id`."""
        return {key: updater for updater in self._updaters for key in updater.groups()}

    @property
    def is_separable(self) -> bool:
        """Whether every optimizer works on each parameter by itself."""
        return all(updater.is_separable for updater in self._updaters)

    @property
    def may_update_early(self) -> bool:
        """Whether a parameter may be updated as soon as it has its gradient. Any hook forbids that."""
        return self.is_separable and not any(updater.is_hooked for updater in self._updaters)

    def scratch_bytes(self, parameters: list[Tensor]) -> list[int]:
        """The bytes that each parameter's update holds."""
        needs = {
            id(parameter): need
            for updater, own in self._shares(parameters)
            for parameter, need in zip(own, updater.scratch_bytes(own), strict=True)
        }
        return [needs[id(parameter)] for parameter in parameters]

    def worth_waiting(self, parameters: list[Tensor]) -> set[int]:
        """The `id` of each small parameter whose update waits, so that many can go together."""
        return {key for updater, own in self._shares(parameters) for key in updater.worth_waiting(own)}

    def eager_bytes(self, parameters: list[Tensor]) -> int:
        """The most bytes of temporaries in any optimizer's own `step`."""
        return max(updater.eager_bytes(parameters) for updater in self._updaters)

    def state_bytes(self, parameters: list[Tensor]) -> int:
        """The bytes of all optimizers' state for these parameters."""
        return sum(updater.state_bytes(parameters) for updater in self._updaters)

    def missing_state_bytes(self, parameters: list[Tensor]) -> int:
        """The bytes of state that the first step has yet to make."""
        return sum(updater.state_bytes(updater.without_state(parameters)) for updater in self._updaters)

    def move_state(self) -> list[int]:
        """Put state beside its parameters in scratch files, and list the bytes that are still to be made
        there.
        """
        return [length for updater in self._updaters for length in updater.move_state()]

    @contextmanager
    def slicing_by_model(self) -> Iterator[bool]:
        """Size all optimizers' slices by the model, and say whether that changes any."""
        with ExitStack() as stack:
            yield any([stack.enter_context(updater.slicing_by_model()) for updater in self._updaters])  # noqa: C419

    def finish(self) -> None:
        """Update what still has a gradient. Each real `step` is called, for schedulers and hooks."""
        may_update_early = self.may_update_early
        for updater in self._updaters:
            if may_update_early:
                for group in updater.optimizer.param_groups:
                    updater.update_group(group)
            elif updater.is_separable:
                slice_steps(updater)
            updater.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _shares(self, parameters: list[Tensor]) -> Iterator[tuple[Updater, list[Tensor]]]:
        for updater in self._updaters:
            groups = updater.groups()
            yield updater, [parameter for parameter in parameters if id(parameter) in groups]
