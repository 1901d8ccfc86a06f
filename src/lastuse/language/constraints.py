"""Type constraints that inference cannot always solve where it meets them.

Which overload a call means, and which tuple `%x.0` is taken from, may be settled by a later line or by
a caller. Such a question waits, and keeps its unknowns from being generalised meanwhile. Whatever is
still open at the end gets its default: `Tensor` for an operator's argument and `Int` for a number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lastuse.errors import ProgramError
from lastuse.ir.tokens import Tokens
from lastuse.ir.types import INT, SEQUENCE, NamedType, TupleType, Type
from lastuse.ir.unify import Mismatch, Unifier
from lastuse.language.syntax import Kernel, Node, Projection

if TYPE_CHECKING:
    from lastuse.language.overloads import Choice, Given


@dataclass
class _Question:
    """A constraint on types that may have to wait for more of them.

    `answer(insist)` says whether it is settled. With `insist` it takes defaults to get there.
    """

    node: Node
    types: Sequence[Type]
    answer: Callable[[bool], bool]


class Solver:
    """The solver of one module's type constraints, which keeps those that cannot be settled yet."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.unifier = Unifier()
        self.chosen: dict[Node, Choice] = {}
        self._known: dict[tuple[str, str], list[Choice]] = {}
        self._recent: list[_Question] = []
        self._waiting: list[list[_Question]] = []

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Turn a type error in the enclosed block into one that points at `node`."""
        try:
            yield
        except (Mismatch, ProgramError) as error:
            raise self.tokens.error(str(error), node.at) from None

    def unify(self, node: Node, found: Type, wanted: Type) -> None:
        """Make the type that `node` has equal to the one that is wanted, or raise an error there."""
        try:
            self.unifier.unify(found, wanted)
        except Mismatch as mismatch:
            with self.blaming(node):
                text = self.unifier.text
                raise Mismatch(
                    str(mismatch) or f"expected {text(wanted)}, but this is {text(found)}"
                ) from None

    def _ask(self, node: Node, types: Sequence[Type], answer: Callable[[bool], bool]) -> None:
        if not answer(False):
            self._recent.append(_Question(node, types, answer))

    def set_aside(self) -> None:
        """Solve the constraints that can be solved before generalising, and keep the rest monomorphic."""
        still_open = [question for question in self._recent if not question.answer(False)]
        for question in still_open:
            with self.blaming(question.node):
                for type_ in question.types:
                    self.unifier.pin(type_)
        if still_open:
            self._waiting.append(still_open)
        self._recent = []

    def finish(self) -> None:
        """Solve all that is left. Callers come first, since they tell their callees' types."""
        self.set_aside()
        questions = [question for group in reversed(self._waiting) for question in group]
        for insist in (False, True):
            before = None
            while questions and len(questions) != before:
                before = len(questions)
                questions = [question for question in questions if not question.answer(insist)]
        for question in questions:
            raise self.tokens.error("cannot tell what tuple this is; annotate its type", question.node.at)

    def division(self, node: Node, type_: Type) -> None:
        """Constrain the type of a division.

        `/` rounds down on `Int` only, so one function cannot serve both.
        """

        def answer(insist: bool) -> bool:
            if insist and self.unifier.is_unknown(type_):
                self.unify(node, type_, INT)
            return not self.unifier.is_unknown(type_)

        self._ask(node, [type_], answer)

    def projection(self, node: Projection, whole: Type) -> Type:
        """Return the type of an item of `whole`, which is settled once that is known to be a tuple."""
        part = self.unifier.fresh()

        def answer(_: bool) -> bool:
            head = self.unifier.head(whole)
            if isinstance(head, TupleType) and node.position < len(head.items):
                self.unify(node, head.items[node.position], part)
            elif isinstance(head, NamedType) and head.name == SEQUENCE:
                self.unify(node, head.args[0], part)
            elif not self.unifier.is_unknown(head):
                raise self.tokens.error(f"{self.unifier.text(head)} has no item {node.position}", node.at)
            return not self.unifier.is_unknown(head)

        self._ask(node, [whole, part], answer)
        return part

    def kernel(self, node: Kernel, args: list[Given], kwargs: Mapping[str, Given]) -> Type:
        """Return the type of an operator's result.

        Its overload is chosen once the arguments' types are known.
        """
        from lastuse.language.overloads import types_in

        result = self.unifier.fresh()
        types = list(types_in([*args, *kwargs.values()]))

        possible = self._choices(node, args, kwargs)
        agreed = possible[0].results if len({choice.results for choice in possible}) == 1 else None

        def answer(insist: bool) -> bool:
            if node not in self.chosen and (insist or not any(map(self.unifier.is_unknown, types))):
                self.chosen[node] = self._choices(node, args, kwargs)[0]
                for given, assumed in self.chosen[node].assumed:
                    self.unify(node, given, assumed)
            results = self.chosen[node].results if node in self.chosen else agreed
            return (
                results is not None and self._returns(node, results, result, insist) and node in self.chosen
            )

        if not possible[0].assumed:
            self.chosen[node] = possible[0]
        self._ask(node, [result, *types], answer)
        return result

    def _choices(self, node: Kernel, args: list[Given], kwargs: Mapping[str, Given]) -> list[Choice]:
        """A model makes the same few calls over and over, so those without unknowns are remembered."""
        from lastuse.language.overloads import arguments_text, choices

        with self.blaming(node):
            key = (node.name, arguments_text(args, kwargs, self.unifier))
            found = self._known.get(key) or choices(node.name, args, kwargs, self.unifier)
        if not any(choice.assumed for choice in found):
            self._known[key] = found
        return found

    def _returns(self, node: Kernel, types: tuple[Type, ...], result: Type, insist: bool) -> bool:
        """A list of results is a tuple if a pattern or an annotation says how long it is."""
        returned = types[0] if len(types) == 1 else TupleType(types)
        if isinstance(returned, NamedType) and returned.name == SEQUENCE:
            head = self.unifier.head(result)
            if self.unifier.is_unknown(head) and not insist:
                return False
            returned = TupleType(returned.args * len(head.items)) if isinstance(head, TupleType) else returned
        self.unify(node, returned, result)
        return True
