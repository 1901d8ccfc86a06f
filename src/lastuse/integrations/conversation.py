"""A conversation with a language model, as `lastuse chat` holds it.

Each reply is one call of transformers' `generate`. The key-value cache that it returns is passed to the next
call, which then reads only the tokens that are new.
"""

from __future__ import annotations

import threading
import time
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lastuse.checkpoints.pretrained import from_pretrained, import_transformers
from lastuse.compiled.module import apply
from lastuse.errors import UsageError
from lastuse.support.progress import say, waited_seconds

transformers = import_transformers()

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_UNBOUNDED_CONTEXT = 1 << 20  # for a model that names no most positions, as a recurrent one
_REPLY_SHARE = 4  # old turns are forgotten to keep one part in this many of the context for the reply


class ChatModel(NamedTuple):
    """A model whose calls are planned, and its tokenizer."""

    model: Any
    tokenizer: Any


class Reply(NamedTuple):
    """The figures of one reply. The rate is that after its first token, without the time spent compiling."""

    tokens: int
    tokens_a_second: float
    compiling_seconds: float


def open_chat_model(name: str, gguf_file: str | None, dtype: str | None) -> ChatModel:
    """Open a model of the hub, a folder or a GGUF file, with its weights left in their files."""
    transformers.logging.set_verbosity_error()
    name = name.removeprefix("hf:")
    if gguf_file is None and Path(name).is_file():
        name, gguf_file = str(Path(name).parent), Path(name).name
    in_gguf = {"gguf_file": gguf_file} if gguf_file else {}
    try:
        model = from_pretrained(name, dtype=dtype and getattr(torch, dtype), **in_gguf)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **in_gguf)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot open the model {name}: {error}") from None
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise UsageError(
            f"{name} is a {type(model).__name__}; name a model that continues text, as Llama does"
        )
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UsageError(f"{name} has no tokenizer; save one there with `tokenizer.save_pretrained`")
    config = model.generation_config
    config.cache_implementation = None  # a cache of a fixed length could not serve the next turn
    if config.eos_token_id is None:
        config.eos_token_id = tokenizer.eos_token_id
    apply(model)
    return ChatModel(model, tokenizer)


class Conversation:
    """The messages so far, and the cache of their tokens. An `assistant` drafts tokens for the model."""

    def __init__(self, main: ChatModel, assistant: ChatModel | None = None) -> None:
        self.messages: list[dict[str, str]] = []
        self._model, self._tokenizer = main
        self._template = None if main.tokenizer.chat_template else _PLAIN_TEMPLATE
        if self._template:
            say("this model has no chat template, so it continues your text; Ctrl-C ends its reply")
        self._context = min(_context(each.model) for each in (main, assistant) if each)
        self._assisting = _assisting(main, assistant) if assistant else {}
        self._cache: dict[str, Any] = {}  # under the name by which this transformers passes it
        self._cached_tokens: list[int] = []

    def reply(self, message: str, interrupted: threading.Event) -> Reply:
        """Print the model's answer as it is made. It ends early once `interrupted` is set."""
        messages, prompt = self._fitted([*self.messages, {"role": "user", "content": message}])
        ids, streamer = torch.tensor([prompt]), _TimedStreamer(self._tokenizer)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(self._most_new_tokens, self._context - len(prompt)),
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=True,
            streamer=streamer,
            stopping_criteria=[lambda ids, *_, **__: torch.full(ids.shape[:1], interrupted.is_set())],
            **self._take_cache(prompt),
            **self._assisting,
        )
        tokens = output.sequences[0].tolist()
        answer = self._tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        if not self._assisting:  # assisted decoding would add the whole prompt to a cache that has it
            self._cache = {
                name: item for name, item in output.items() if isinstance(item, transformers.Cache)
            }
            self._cached_tokens = tokens[:-1]  # the model has not read its last token
        return streamer.figures()

    @property
    def _most_new_tokens(self) -> int:
        return int(self._model.generation_config.max_new_tokens or self._context)

    def _fitted(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for a reply in the model's context, and their tokens."""
        longest = self._context - min(self._most_new_tokens, self._context // _REPLY_SHARE)
        for first in range(0, len(messages), 2):
            prompt = self._tokenizer.apply_chat_template(
                messages[first:], chat_template=self._template, add_generation_prompt=True, return_dict=False
            )
            if len(prompt) <= longest:
                break
        if not 0 < len(prompt) < self._context:
            raise UsageError(f"that message is {len(prompt)} tokens; write one of 1 to {self._context - 1}")
        if first:
            say(f"the model reads at most {self._context} tokens, so it forgets the earliest turns")
        return messages[first:], prompt

    def _take_cache(self, prompt: list[int]) -> dict[str, Any]:
        """The arguments that give `generate` the cache, cut back to what `prompt` begins with.

        The two can differ, since a template may rewrite earlier turns, and text may split into other tokens
        than those that made it. A cache that has forgotten its past, as a sliding window has, starts anew.
        """
        arguments, self._cache = self._cache, {}
        pairs = zip(self._cached_tokens, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if extra := len(self._cached_tokens) - shared:
            for cache in arguments.values():
                layers = getattr(cache, "layers", [None])
                if not shared or any(type(layer) is not transformers.DynamicLayer for layer in layers):
                    return {}
                cache.crop(-extra)
        return arguments


def _context(model: Any) -> int:
    """The most tokens that the model can read."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNBOUNDED_CONTEXT


def _assisting(main: ChatModel, assistant: ChatModel) -> dict[str, Any]:
    """The arguments of `generate` for assisted decoding. Drafts in another vocabulary go through text."""
    arguments = {"assistant_model": assistant.model}
    if len({each.model.config.get_text_config().vocab_size for each in (main, assistant)}) > 1:
        arguments |= {"tokenizer": main.tokenizer, "assistant_tokenizer": assistant.tokenizer}
    return arguments


class _Moment(NamedTuple):
    """How far a reply has come: its tokens, and the seconds on a clock that stops while lastuse compiles."""

    tokens: int
    seconds: float


class _TimedStreamer(transformers.TextStreamer):  # type: ignore[name-defined]
    """A streamer that prints a reply, and notes when its tokens come."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._waited_before = waited_seconds()
        self._moments: list[_Moment] = []  # the first is that of the prompt

    def put(self, value: torch.Tensor) -> None:
        tokens = self._moments[-1].tokens + value.numel() if self._moments else 0
        self._moments.append(_Moment(tokens, time.monotonic() - waited_seconds()))
        super().put(value)

    def figures(self) -> Reply:
        first, last = self._moments[1 if len(self._moments) > 2 else 0], self._moments[-1]
        rate = (last.tokens - first.tokens) / (last.seconds - first.seconds)
        return Reply(last.tokens, rate, waited_seconds() - self._waited_before)
