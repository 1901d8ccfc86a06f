"""The lexer, which splits a program's text into tokens and points at one of them in an error."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Source

MAX_NESTING = 256
END = ""
_MAX_DIGITS = 400
_EXCERPT_WIDTH = 100
_TOKEN = re.compile(
    r"""
    //.*
    | [%@]\w+
    | [^\W\d]\w*(?:\.[^\W\d]\w*)*
    | (?<=\.)[0-9]+
    | [0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?
    | "(?:[^"\\]|\\.)*+"?
    | -> | => | [<>=!]= | \$\{
    | \S
    """,
    re.VERBOSE,
)

Item = TypeVar("Item")


def is_word(token: str) -> bool:
    """Return whether a token is an identifier or a keyword."""
    return token.isidentifier()


def is_number(token: str) -> bool:
    """Return whether a token starts with a digit."""
    return "0" <= token[:1] <= "9"


def has_sigil(token: str, sigil: str) -> bool:
    """Return whether a token is a name with this prefix, such as `%x` or `@main`."""
    return len(token) > 1 and token[0] == sigil


class Tokens:
    """A stream of tokens. Tokens are plain strings, and a place in the text is the index of one."""

    def __init__(self, text: str, file: str, limit: int) -> None:
        if len(text) > limit:
            raise ProgramError(f"{file}: the program is longer than the limit of {limit:,} characters")
        self.file = file
        self.position = 0
        self.words: list[str] = []
        self._rows: list[int] = []
        self._lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
        self._nesting = 0
        for row, line in enumerate(self._lines):
            found = _TOKEN.findall(line)
            if found and found[-1].startswith("//"):
                found.pop()
            self.words += found
            self._rows += [row] * len(found)
        self._rows += [self._rows[-1] if self._rows else 0] * 2
        self.words += [END, END]

    def peek(self, ahead: int = 0) -> str:
        """Return a coming token without consuming it."""
        return self.words[self.position + ahead]

    def take(self) -> str:
        """Consume and return the next token. The end is never consumed."""
        token = self.words[self.position]
        self.position += token != END
        return token

    def accept(self, token: str) -> bool:
        """Consume the next token if it is `token`, and return whether it was."""
        found = self.words[self.position] == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        """Consume `token`, or raise `ProgramError`."""
        if not self.accept(token):
            raise self.unexpected(f"`{token}`")

    def word(self, what: str) -> str:
        """Consume an identifier. `what` says in the error what was expected."""
        if not is_word(self.peek()):
            raise self.unexpected(what)
        return self.take()

    def name(self, sigil: str) -> str:
        """Consume a name such as `%x`, and return it without its sigil."""
        if not has_sigil(self.peek(), sigil):
            raise self.unexpected(f"a name such as {sigil}x")
        return self.take()[1:]

    def number(self) -> int | float:
        """Consume an unsigned integer or float."""
        token = self.peek()
        if not is_number(token):
            raise self.unexpected("a number")
        if len(token) > _MAX_DIGITS:
            raise self.error(f"a number may have at most {_MAX_DIGITS} digits")
        self.position += 1
        return int(token) if token.isdigit() else float(token)

    def string(self) -> str:
        """Consume a string in JSON's syntax."""
        try:
            value = json.loads(self.peek())
        except ValueError:
            value = None
        if not isinstance(value, str):
            raise self.unexpected("a string in double quotes")
        self.position += 1
        return value

    def items(self, read: Callable[[], Item], close: str) -> list[Item]:
        """Read up to and including `close`. Commas separate the items, and may follow the last."""
        found = []
        with self:
            while not self.accept(close):
                found.append(read())
                if not self.accept(",") and self.peek() != close:
                    raise self.unexpected(f"`,` or `{close}`")
        return found

    def group(self, read: Callable[[], Item], pack: Callable[[tuple[Item, ...]], Item]) -> Item:
        """Read what follows a `(`: one item in parentheses, or a tuple, which `pack` builds."""
        found = self.items(read, ")")
        alone = len(found) == 1 and self.words[self.position - 2] != ","
        return found[0] if alone else pack(tuple(found))

    def __enter__(self) -> None:
        """Go one level deeper."""
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise self.error(
                f"the program is nested more than {MAX_NESTING} levels deep; split it with `let`"
            )

    def __exit__(self, *_: object) -> None:
        self._nesting -= 1

    def source(self, at: int) -> Source:
        """Return the file and line of the token at index `at`."""
        return Source(self.file, self._rows[at] + 1)

    def unexpected(self, wanted: str) -> ProgramError:
        """Build the error that says what was `wanted` in place of the next token."""
        token = self.peek()
        found = "the end of the program" if token == END else f"`{_printable(token[:40])}`"
        return self.error(f"expected {wanted}, but found {found}")

    def error(self, message: str, at: int | None = None) -> ProgramError:
        """Build an error that shows a token's line with a caret under it; by default the next token's."""
        at = self.position if at is None else at
        row = self._rows[at]
        line = self._lines[row]
        earlier = at - self._rows.index(row)
        match = next(islice(_TOKEN.finditer(line), earlier, None), None)
        column = match.start() if match else len(line.rstrip())
        start = max(0, column - _EXCERPT_WIDTH // 2) if len(line) > _EXCERPT_WIDTH else 0
        excerpt = _printable(line[start : start + _EXCERPT_WIDTH].rstrip())
        pointer = " " * (column - start) + "^"
        return ProgramError(f"{self.file}:{row + 1}:{column + 1}: {message}\n  {excerpt}\n  {pointer}")


def _printable(text: str) -> str:
    return "".join(item if item.isprintable() else " " if item.isspace() else "?" for item in text)
