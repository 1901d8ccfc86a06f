"""`lastuse chat`: talk to a language model inside a limit on memory."""

from __future__ import annotations

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from lastuse.cli.options import Dtype, Limit, check_dtype
from lastuse.errors import UsageError
from lastuse.support.available import resident, status_bytes
from lastuse.support.progress import say, waiting
from lastuse.support.units import format_bytes, parse_memory

if TYPE_CHECKING:
    from lastuse.integrations.conversation import Reply


def chat(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a .gguf file.")],
    memory: Limit = "auto",
    gguf_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="The GGUF file in MODEL that has the weights.")
    ] = None,
    dtype: Dtype = None,
    assistant: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model that drafts tokens for MODEL.")
    ] = None,
) -> None:
    """Chat with a language model inside a limit on memory, one line of input a turn.

    Ctrl-C ends a reply. A second one, or the end of the input, ends the chat.
    """
    limit = parse_memory(memory)
    assert limit is not None
    check_dtype(dtype)
    resident()  # refuses a system that has no limits, before any download
    with waiting("importing torch"):
        import lastuse
        from lastuse.engines.driver import driver_library

    with lastuse.limit(limit):
        driver_library()  # builds the kernels too, while transformers has yet to take the compiler's room
        with waiting("importing transformers"):
            from lastuse.integrations.conversation import Conversation, open_chat_model

        drafter = open_chat_model(assistant, None, dtype) if assistant else None
        conversation = Conversation(open_chat_model(model, gguf_file, dtype), drafter)
        for message in _messages():
            try:
                with _interruptible() as interrupted:
                    reply = conversation.reply(message, interrupted)
            except UsageError as error:
                if not sys.stdin.isatty():
                    raise
                say(str(error))
            else:
                say(_summary(reply))


def _messages() -> Iterator[str]:
    """The lines of standard input that are not blank. A person at a terminal gets a prompt for each."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


@contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """In the block, a first Ctrl-C only sets the event. A second raises `KeyboardInterrupt`."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def _summary(reply: Reply) -> str:
    compiling = f", compiling {reply.compiling_seconds:.1f} s" if reply.compiling_seconds >= 0.05 else ""
    return (
        f"{reply.tokens} tokens at {reply.tokens_a_second:.1f} tokens/s, "
        f"peak {format_bytes(status_bytes('VmHWM'))}{compiling}"
    )
